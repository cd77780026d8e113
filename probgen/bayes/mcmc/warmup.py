"""Windowed adaptation in the typical set: the metric, trajectory lengths and proposals."""

import math
from itertools import zip_longest

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.kernels import proposal
from probgen.bayes.mcmc.sampler import Sampler, Trajectory
from probgen.bayes.mcmc.window import Window, max_r_hat

# For each window, the minimum number of iterations, and of draws over all walkers.
WINDOWS = ((8, 100), (12, 250), (20, 600))
EXTRA_WINDOWS = 2  # Each twice as long as the last, while R-hat between walkers is high.
EARLY_LEAPFROGS = (16, 32)  # The caps in the first windows, whose metric is still rough.
COSTLY_WORK = 3.0  # The nominal seconds after which another window counts as costly.
TERMINAL_BUFFER = 10  # Iterations in which only the step sizes adapt, as in Stan.
MAX_R_HAT, FAR_R_HAT = 1.3, 2.0
MAX_PROPOSAL_DIM = 32
COMPONENTS = 4
MIN_JUMP_RATE = 0.25  # Acceptance rate, for joint proposals. A group's are kept at any rate.
SEPARATE_MODES = "HMC's walkers stayed apart, as they do in separate modes"


class HMCUnsuitable(Exception):
    """HMC does not suit this posterior. The message says why."""


def tune(sampler: Sampler, budget: Budget, *, allow_fallback: bool) -> Window | None:
    """Tune the sampler, and return its last window, or None if the time ran out before any.

    Raises:
        HMCUnsuitable: If `allow_fallback`, and R-hat stays very high, or high while HMC is costly.
    """
    target, walkers, window = sampler.target, len(sampler.state.u), None
    max_leapfrogs, start_work = sampler.joint.max_leapfrogs, target.work
    lengths = [max(min_length, math.ceil(rows / walkers)) for min_length, rows in WINDOWS]
    budget.begin("tuning", sum(lengths) + TERMINAL_BUFFER)
    extra = [lengths[-1] * 2 << i for i in range(EXTRA_WINDOWS)]
    for index, (length, limit) in enumerate(zip_longest(lengths + extra, EARLY_LEAPFROGS)):
        if window is not None and limit is None:
            is_extra = index >= len(lengths)
            unmixed = max_r_hat(window.u, window.log_p) > MAX_R_HAT
            costly = sampler.joint.n_leapfrogs > EARLY_LEAPFROGS[-1]
            costly |= is_extra and target.work - start_work > COSTLY_WORK
            if unmixed and allow_fallback and costly:
                raise HMCUnsuitable(SEPARATE_MODES)
            if is_extra and not unmixed:
                return window
            if is_extra:
                budget.begin("tuning further", length + TERMINAL_BUFFER)
        states, sampler.joint.max_leapfrogs = [], min(max_leapfrogs, limit or max_leapfrogs)
        for i in range(length):
            if budget.expired:
                return window
            sampler.iterate(_gain(i, walkers))
            states.append(sampler.state)
            budget.advance()
        window = Window.of(states[length // 8 :])
        window = window.recentred(target, torch.ones_like(window.log_p[0]) > 0)
        sampler.state = window.last
        sampler.joint.max_leapfrogs = max_leapfrogs
        refit(sampler, window)
    if allow_fallback and window is not None and max_r_hat(window.u, window.log_p) > FAR_R_HAT:
        raise HMCUnsuitable(SEPARATE_MODES)
    return window


def adapt_step_sizes(sampler: Sampler, window: Window, budget: Budget) -> float:
    """Adapt the step sizes to the final metric, and add joint independence steps if they pay.

    Returns:
        The work of one iteration.
    """
    target, walkers = sampler.target, len(sampler.state.u)
    if target.groups is None and 0 < target.dim <= MAX_PROPOSAL_DIM:
        points = window.u.transpose(0, 1).flatten(0, 1)[:, None]
        sampler.proposal = proposal.fit(points, COMPONENTS)
    sampler.n_jumps, sampler.jump_rates = 1, []
    iterations, start_work = max(TERMINAL_BUFFER, 100 // walkers), target.work
    for i in range(iterations):
        if not budget.expired:
            sampler.iterate(_gain(i + 2, walkers))
            budget.advance()
    if target.groups is None and sum(sampler.jump_rates) < MIN_JUMP_RATE * len(sampler.jump_rates):
        sampler.proposal = None
    sampler.reduce_step_size(1.0)
    return (target.work - start_work) / iterations


def refit(sampler: Sampler, window: Window) -> None:
    """Fit all but the step sizes to a window."""
    target, all_walkers = sampler.target, torch.ones_like(window.log_p[0]) > 0
    if target.colours:
        sampler.code_scales = window.codes.flatten(0, 1).std(0)
    if not target.dim:
        return
    sampler.metric = window.metric(target, all_walkers) or sampler.metric
    deviations = (window.u - window.u.mean(0)).flatten(0, 1)
    whitened = sampler.metric.inverse(deviations)
    sds = torch.cat([whitened, whitened @ sampler.metric.axes], 1).std(0)
    sampler.joint.length = _trajectory_length(sds.quantile(0.95)[None])
    if (groups := target.groups) is None:
        return
    sampler.group_metric = sampler.metric.without_axes()
    if sampler.by_group is None:
        steps = deviations.new_full((groups.count,), 0.7 * groups.size**-0.25)
        sampler.by_group = Trajectory(steps, sampler.joint.max_leapfrogs)
    sds = sampler.group_metric.inverse(deviations)[:, target.group_start :].std(0)
    sampler.by_group.length = _trajectory_length(sds.view(groups.count, -1).amax(1))
    if groups.size <= MAX_PROPOSAL_DIM:
        local = window.u[..., target.group_start :].transpose(0, 1)
        local = local.reshape(-1, groups.count, groups.size)
        sampler.proposal, sampler.n_jumps = proposal.fit(local, COMPONENTS), 2


def _trajectory_length(sd: Tensor) -> Tensor:
    """Return pi/2 * max(sd, 1). Exact HMC on N(0, sd^2) gives independent draws at pi/2 * sd."""
    return math.pi / 2 * sd.nan_to_num(1).clamp(min=1)


def _gain(iteration: int, walkers: int) -> float:
    """Return the Robbins-Monro gain, which is larger with more walkers to average over."""
    return min(1.5, math.sqrt(walkers) / 3) / math.sqrt(1 + iteration / 3)
