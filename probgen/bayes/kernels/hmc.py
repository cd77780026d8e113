"""Hamiltonian Monte Carlo, jointly or for each group given the shared latents."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.state import Density, State, by_cell, log_density_ratio, metropolis

MAX_ENERGY_ERROR = 1000.0  # As in Stan.


class Info(NamedTuple):
    """Diagnostics of one transition. All have shape (walkers, groups), or (walkers, 1)."""

    acceptance: Tensor
    diverging: Tensor
    out_of_support: Tensor  # The trajectory was stable, but ended at zero or undefined density.


def hmc(
    density: Density,
    state: State,
    metric: Metric,
    step: Tensor,
    leapfrogs: int,
    group_start: int | None = None,
) -> tuple[State, Info]:
    """Follow one trajectory from each point, and accept or reject its end.

    Args:
        step: The step size, shape (walkers, 1), or with `group_start`, (walkers, groups).
        group_start: Where the groups begin in u. The shared latents are then held fixed. Given
            those, the groups are independent, so each has its own step size and its own
            accept/reject step. The metric must be block-diagonal in them.
    """
    if state.gradient is None:
        state = density.state(state.u, state.codes, gradient=True)
    r0 = torch.randn_like(state.u)  # The momentum.
    step_size = step if group_start is None else by_cell(step, group_start, r0.shape[1])
    new, r = leapfrog(density, state, r0, metric, step_size, leapfrogs)
    kinetic = (r.square() - r0.square())[:, group_start:].view(*step.shape, -1).sum(2) / 2
    log_ratio = log_density_ratio(state, new, group_start is not None)
    out_of_support = ~log_ratio.isfinite() & (kinetic < MAX_ENERGY_ERROR)
    diverging = ~(kinetic - log_ratio < MAX_ENERGY_ERROR) & ~out_of_support
    state, acceptance = metropolis(state, new, log_ratio - kinetic, group_start)
    return state, Info(acceptance, diverging, out_of_support)


def leapfrog(
    density: Density, state: State, momentum: Tensor, metric: Metric, step: Tensor, n: int
) -> tuple[State, Tensor]:
    """Integrate Hamilton's equations, with the momentum in whitened coordinates."""
    assert state.gradient is not None
    momentum = torch.addcmul(momentum, step, metric.transposed(state.gradient), value=0.5)
    u = torch.addcmul(state.u, step, metric.times(momentum))
    for _ in range(n - 1):
        momentum.addcmul_(step, metric.transposed(density.gradient(u, state.codes)))
        u = torch.addcmul(u, step, metric.times(momentum))
    new = density.state(u, state.codes, gradient=True)
    assert new.gradient is not None
    return new, momentum.addcmul_(step, metric.transposed(new.gradient), value=0.5)
