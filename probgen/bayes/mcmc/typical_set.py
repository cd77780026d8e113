"""The first phase of warm-up: from overdispersed initial points to the typical set.

Each walker has a step size of its own here, since they meet very different curvatures. The metric
is fitted anew every few iterations, and so acts as a quasi-Newton method does.
"""

import math

import torch
from torch import Tensor

from probgen.bayes import inits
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


def find_typical_set(target: Target, walkers: int, budget: Budget) -> tuple[Sampler, int]:
    """Return a sampler in the typical set, and how many of its walkers had to be restarted."""
    state = _initial_state(target, walkers, budget)
    assert state.gradient is not None
    default_step = 0.7 * max(1, target.dim) ** -0.25
    gradient_scale = state.gradient.abs().quantile(0.75, 0) if target.dim else state.u[0]
    metric = Metric(torch.where(gradient_scale > 0, gradient_scale, 1).rsqrt().clamp(1e-10, 1e3))
    gradient_square = metric.transposed(state.gradient).square().mean(1, keepdim=True)
    step = gradient_square.rsqrt().clamp(max=default_step)
    last_mean_log_p, stationary_windows = torch.full_like(state.log_p, -math.inf), 0
    stuck = torch.zeros_like(last_mean_log_p, dtype=torch.bool)
    budget.begin("finding the posterior", MAX_WINDOWS)
    for n_windows in range(1, MAX_WINDOWS + 1 if target.dim else 0):
        states = [state]
        for _ in range(ITERATIONS):
            if budget.expired:
                return Sampler(target, state, metric, default_step), 0
            if target.colours:
                state = update_codes(target, state, state.codes.std(0))
            leapfrogs = min(12, max(3, math.ceil(1.2 / float(step.median()))))
            state, info = hmc(
                target, state, metric, step, leapfrogs if target.differentiable else 1
            )
            step = (step * (2 * info.acceptance - 1.4).exp()).clamp(max=2 * default_step)
            states.append(state)
        budget.advance()
        window = Window.of(states)
        mean_log_p = window.log_p[-3:].mean(0)
        best_half = mean_log_p >= mean_log_p.median()
        stuck, stiffness = _negligible(window, mean_log_p), window.stiffness(metric)
        window = window.recentred(target, best_half)
        state, metric = window.last, window.metric(target, best_half, balance=True) or metric
        step = step * (stiffness / window.stiffness(metric)).nan_to_num(1)
        step = step.clamp(1e-30, default_step)
        # Over one window, a stationary walker's log density rises by this much only rarely.
        rising = mean_log_p - last_mean_log_p > 2 + 1.5 * math.sqrt(target.dim)
        last_mean_log_p = window.log_p[-3:].mean(0)
        transient = rising.double().mean() > 0.2 or bool(rising[mean_log_p.argmax()])
        stationary_windows = 0 if transient else stationary_windows + 1
        required = 2 if stuck.double().mean() > 0.5 else 1
        if n_windows >= MIN_WINDOWS and stationary_windows >= required:
            break
    kept = (~stuck).nonzero()[:, 0]
    donors = kept[torch.randint(len(kept), stuck.shape, device=stuck.device)]
    index = torch.where(stuck, donors, torch.arange(walkers, device=stuck.device))
    median_step = float(step[kept].median().nan_to_num(1))
    return Sampler(target, state.take(index), metric, median_step), int(stuck.sum())


def _initial_state(target: Target, walkers: int, budget: Budget) -> State:
    """Start some walkers at the best of many candidates, and others at lower-ranked ones."""
    # A model that branches is drawn from one run at a time.
    seconds = min(0.1, budget.left / 10) * (target.dim < 100 and not target.batcher.branching)
    n = int(max(4 * walkers, min(MAX_CANDIDATES, seconds / target.seconds_per_row)))
    u, codes = inits.candidates(target, n, n // 2)
    ids = torch.arange(walkers, device=u.device)
    ranks = (ids + (len(u) - walkers) * (ids / walkers) ** 3).long().clamp(min=0) % len(u)
    index = (ranks if len(u) > walkers else ids % len(u))[torch.randperm(walkers)]
    state = target.state(u[index], codes[index], gradient=True)
    for sweep in range(200 if target.colours else 0):
        if state.log_p.isfinite().all():
            break
        state = update_codes(target, state, torch.full_like(codes[0], 1.2 ** (sweep % 40)))
    if not (possible := state.log_p.isfinite()).any():
        raise inits.no_density_error(target, state.u, state.codes)
    return state.take(torch.where(possible, ids, possible.double().argmax()))


def _negligible(window: Window, mean_log_p: Tensor) -> Tensor:
    """Mark walkers in modes of negligible mass, by log density and by a Laplace approximation."""
    margin = 15 + 5 * math.sqrt(window.u.shape[2])
    log_mass = mean_log_p - window.gradient.square().mean(0).clamp(min=1e-300).log().sum(1) / 2
    low_density = mean_log_p < mean_log_p.max() - margin
    return low_density & (log_mass < log_mass[mean_log_p.argmax()] - margin)
