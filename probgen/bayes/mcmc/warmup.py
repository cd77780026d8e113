"""The rest of the warm-up: fitting the metric, trajectories and proposals in equilibrium."""

import math
from itertools import zip_longest

import torch
from torch import Tensor

from probgen.bayes.budget import Budget
from probgen.bayes.kernels import proposal
from probgen.bayes.mcmc.sampler import Sampler, Trajectory
from probgen.bayes.mcmc.window import Window, disagreement

# The least iterations in each window, and the least points over all walkers.
WINDOWS = ((8, 100), (12, 250), (20, 600))
EXTRA_WINDOWS = 2  # Each twice as long as the last, while the walkers disagree.
EARLY_LEAPFROGS = (16, 32)  # The most in the first windows, whose metric is still rough.
PATIENCE = 3.0  # The nominal seconds after which another window counts as costly.
SETTLING = 10  # Iterations in which only the step sizes are tuned.
MAX_R_HAT, FAR_R_HAT = 1.3, 2.0
MAX_PROPOSAL_DIM = 32
COMPONENTS = 4
MIN_JUMP_RATE = 0.25  # For whole points. A group's rare jumps between modes are worth more.
APART = "HMC's walkers stayed apart, as they do in separate modes"


class Unsuited(Exception):
    """HMC does not suit this posterior. The message says why."""


def tune(sampler: Sampler, budget: Budget, *, may_give_up: bool) -> Window | None:
    """Tune the sampler, and return its last window, or None if the time ran out before any.

    Raises:
        Unsuited: If `may_give_up`, and the walkers stay far apart, or apart at a high cost.
    """
    target, walkers, window = sampler.target, len(sampler.state.u), None
    most, begun = sampler.joint.max_leapfrogs, target.work
    lengths = [max(least, math.ceil(rows / walkers)) for least, rows in WINDOWS]
    budget.begin("tuning", sum(lengths) + SETTLING)
    extra = [lengths[-1] * 2 << i for i in range(EXTRA_WINDOWS)]
    for turn, (length, limit) in enumerate(zip_longest(lengths + extra, EARLY_LEAPFROGS)):
        if window is not None and limit is None:
            further = turn >= len(lengths)
            apart = disagreement(window.u, window.log_p) > MAX_R_HAT
            costly = sampler.joint.needed > EARLY_LEAPFROGS[-1]
            costly |= further and target.work - begun > PATIENCE
            if apart and may_give_up and costly:
                raise Unsuited(APART)
            if further and not apart:
                return window
            if further:
                budget.begin("tuning further", length + SETTLING)
        states, sampler.joint.max_leapfrogs = [], min(most, limit or most)
        for i in range(length):
            if budget.expired:
                return window
            sampler.iterate(_gain(i, walkers))
            states.append(sampler.state)
            budget.advance()
        window = Window.of(states[length // 8 :])
        window = window.recentred(target, torch.ones_like(window.log_p[0]) > 0)
        sampler.state = window.last
        sampler.joint.max_leapfrogs = most
        refit(sampler, window)
    if may_give_up and window is not None and disagreement(window.u, window.log_p) > FAR_R_HAT:
        raise Unsuited(APART)
    return window


def run_until_converged(sampler: Sampler, window: Window, budget: Budget) -> float:
    """Add jumps of the whole point if they pay, and tune the step sizes to the final metric.

    Returns:
        The work of one iteration.
    """
    target, walkers = sampler.target, len(sampler.state.u)
    if target.groups is None and 0 < target.dim <= MAX_PROPOSAL_DIM:
        points = window.u.transpose(0, 1).flatten(0, 1)[:, None]
        sampler.proposal = proposal.fit(points, COMPONENTS)
    sampler.jumps, sampler.jumped = 1, []
    iterations, begun = max(SETTLING, 100 // walkers), target.work
    for i in range(iterations):
        if not budget.expired:
            sampler.iterate(_gain(i + 2, walkers))
            budget.advance()
    if target.groups is None and sum(sampler.jumped) < MIN_JUMP_RATE * len(sampler.jumped):
        sampler.proposal = None
    sampler.tighten(1.0)
    return (target.work - begun) / iterations


def refit(sampler: Sampler, window: Window) -> None:
    """Fit all but the step sizes to a window."""
    target, everyone = sampler.target, torch.ones_like(window.log_p[0]) > 0
    sampler.reach = window.codes.flatten(0, 1).std(0) if target.colours else sampler.reach
    if not target.dim:
        return
    sampler.metric = window.metric(target, everyone) or sampler.metric
    moves = (window.u - window.u.mean(0)).flatten(0, 1)
    white = sampler.metric.inverse(moves)
    widths = torch.cat([white, white @ sampler.metric.axes], 1).std(0)
    sampler.joint.length = _quarter_orbit(widths.quantile(0.95)[None])
    if (groups := target.groups) is None:
        return
    sampler.group_metric = sampler.metric.without_axes()
    if sampler.by_group is None:
        steps = moves.new_full((groups.count,), 0.7 * groups.size**-0.25)
        sampler.by_group = Trajectory(steps, sampler.joint.max_leapfrogs)
    widths = sampler.group_metric.inverse(moves)[:, target.start :].std(0).view(groups.count, -1)
    sampler.by_group.length = _quarter_orbit(widths.amax(1))
    if groups.size <= MAX_PROPOSAL_DIM:
        local = window.u[..., target.start :].transpose(0, 1).reshape(-1, groups.count, groups.size)
        sampler.proposal, sampler.jumps = proposal.fit(local, COMPONENTS), 2


def _quarter_orbit(width: Tensor) -> Tensor:
    """Return the time in which HMC forgets its start in a Gaussian of this standard deviation."""
    return math.pi / 2 * width.nan_to_num(1).clamp(min=1)


def _gain(iteration: int, walkers: int) -> float:
    return min(1.5, math.sqrt(walkers) / 3) / math.sqrt(1 + iteration / 3)
