"""The first part of the warm-up: from dispersed starts to wherever the posterior's mass is.

Each walker has a step size of its own here, since they meet very different curvatures. The metric
is fitted anew every few iterations, and so acts as a quasi-Newton method does.
"""

import math

import torch
from torch import Tensor

from probgen.bayes import starts
from probgen.bayes.budget import Budget
from probgen.bayes.kernels.hmc import hmc
from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.state import State
from probgen.bayes.mcmc.sampler import Sampler, update_codes
from probgen.bayes.mcmc.window import Window
from probgen.bayes.target import Target

ITERATIONS = 5  # In a window.
MIN_WINDOWS, MAX_WINDOWS = 3, 60
MAX_CANDIDATES = 4096


def search(target: Target, walkers: int, budget: Budget) -> tuple[Sampler, int]:
    """Return a sampler in the typical set, and how many of its walkers had to start again."""
    state = _starts(target, walkers, budget)
    assert state.gradient is not None
    usual = 0.7 * max(1, target.dim) ** -0.25
    slope = state.gradient.abs().quantile(0.75, 0) if target.dim else state.u[0]
    metric = Metric(torch.where(slope > 0, slope, 1).rsqrt().clamp(1e-10, 1e3))
    force = metric.transposed(state.gradient).square().mean(1, keepdim=True)
    step, before, calm = force.rsqrt().clamp(max=usual), torch.full_like(state.log_p, -math.inf), 0
    lost = torch.zeros_like(before, dtype=torch.bool)
    budget.begin("finding the posterior", MAX_WINDOWS)
    for turn in range(1, MAX_WINDOWS + 1 if target.dim else 0):
        states = [state]
        for _ in range(ITERATIONS):
            if budget.expired:
                return Sampler(target, state, metric, usual), 0
            if target.colours:
                state = update_codes(target, state, state.codes.std(0))
            leapfrogs = min(12, max(3, math.ceil(1.2 / float(step.median()))))
            state, info = hmc(
                target, state, metric, step, leapfrogs if target.differentiable else 1
            )
            step = (step * (2 * info.acceptance - 1.4).exp()).clamp(max=2 * usual)
            states.append(state)
        budget.advance()
        window = Window.of(states)
        level = window.log_p[-3:].mean(0)
        good = level >= level.median()
        lost, stiffness = _negligible(window, level), window.stiffness(metric)
        window = window.recentred(target, good)
        state, metric = window.last, window.metric(target, good, balance=True) or metric
        step = (step * (stiffness / window.stiffness(metric)).nan_to_num(1)).clamp(1e-30, usual)
        # Over one window, a walker in equilibrium rises by this much only rarely.
        rising = level - before > 2 + 1.5 * math.sqrt(target.dim)
        before = window.log_p[-3:].mean(0)
        busy = rising.double().mean() > 0.2 or bool(rising[level.argmax()])
        calm = 0 if busy else calm + 1
        if turn >= MIN_WINDOWS and calm >= (2 if lost.double().mean() > 0.5 else 1):
            break
    kept = (~lost).nonzero()[:, 0]
    donors = kept[torch.randint(len(kept), lost.shape, device=lost.device)]
    index = torch.where(lost, donors, torch.arange(walkers, device=lost.device))
    return Sampler(
        target, state.take(index), metric, float(step[kept].median().nan_to_num(1))
    ), int(lost.sum())


def _starts(target: Target, walkers: int, budget: Budget) -> State:
    """Start some walkers at the best of many points, and others at quite ordinary ones."""
    # A model that branches is drawn from one run at a time.
    seconds = min(0.1, budget.left / 10) * (target.dim < 100 and not target.batcher.branching)
    n = int(max(4 * walkers, min(MAX_CANDIDATES, seconds / target.seconds_per_row)))
    u, codes = starts.candidates(target, n, n // 2)
    turns = torch.arange(walkers, device=u.device)
    ranks = (turns + (len(u) - walkers) * (turns / walkers) ** 3).long().clamp(min=0) % len(u)
    index = (ranks if len(u) > walkers else turns % len(u))[torch.randperm(walkers)]
    state = target.state(u[index], codes[index], gradient=True)
    for turn in range(200 if target.colours else 0):
        if state.log_p.isfinite().all():
            break
        state = update_codes(target, state, torch.full_like(codes[0], 1.2 ** (turn % 40)))
    if not (possible := state.log_p.isfinite()).any():
        raise starts.no_density(target, state.u, state.codes)
    return state.take(torch.where(possible, turns, possible.double().argmax()))


def _negligible(window: Window, level: Tensor) -> Tensor:
    """Mark the walkers in places of next to no mass, by their density and by their width too."""
    margin = 15 + 5 * math.sqrt(window.u.shape[2])
    mass = level - window.gradient.square().mean(0).clamp(min=1e-300).log().sum(1) / 2
    return (level < level.max() - margin) & (mass < mass[level.argmax()] - margin)
