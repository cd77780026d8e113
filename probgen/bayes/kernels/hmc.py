"""Hamiltonian Monte Carlo, for whole points or for each group by itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.state import Density, State, by_cell, gain, metropolis

MAX_ENERGY_ERROR = 1000.0  # As in Stan.


class Info(NamedTuple):
    """All have shape (walkers, groups), or (walkers, 1)."""

    acceptance: Tensor
    diverging: Tensor
    blocked: Tensor  # The trajectory was stable, but ended where there is no density.


def hmc(
    density: Density,
    state: State,
    metric: Metric,
    step: Tensor,
    leapfrogs: int,
    start: int | None = None,
) -> tuple[State, Info]:
    """Follow one trajectory from each point, and accept or reject its end.

    Args:
        step: Shape (walkers, 1), or with `start`, (walkers, groups).
        start: Where the groups begin in u. The shared latents then stay as they are. Given those,
            the groups are independent, so each has its own step size and its own verdict. The
            metric must not mix them.
    """
    if state.gradient is None:
        state = density.state(state.u, state.codes, gradient=True)
    first = torch.randn_like(state.u)
    size = step if start is None else by_cell(step, start, first.shape[1])
    new, momentum = leapfrog(density, state, first, metric, size, leapfrogs)
    kinetic = (momentum.square() - first.square())[:, start:].view(*step.shape, -1).sum(2) / 2
    change = gain(state, new, start is not None)
    blocked = ~change.isfinite() & (kinetic < MAX_ENERGY_ERROR)
    diverging = ~(kinetic - change < MAX_ENERGY_ERROR) & ~blocked
    state, acceptance = metropolis(state, new, change - kinetic, start)
    return state, Info(acceptance, diverging, blocked)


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
