"""Metropolis steps that need no gradient, from proposals fitted to earlier draws."""

import torch
from torch import Tensor

from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.proposal import Proposal
from probgen.bayes.kernels.state import Density, State, gain, metropolis

FREEDOM = 6


def jump(
    density: Density, state: State, proposal: Proposal, start: int | None = None
) -> tuple[State, Tensor]:
    """Propose independent draws, which can cross between modes: whole, or a group at a time."""
    drawn = proposal.sample(len(state.u))
    u = torch.cat([state.u[:, : start or 0], drawn.flatten(1)], 1)
    new = density.state(u, state.codes)
    back = proposal.log_prob(state.u[:, start:].reshape(drawn.shape)) - proposal.log_prob(drawn)
    return metropolis(state, new, gain(state, new, start is not None) + back, start)


def crank_nicolson(
    density: Density, state: State, centre: Tensor, root: Metric, step: Tensor
) -> tuple[State, Tensor]:
    """Propose steps that preserve a Student t (Kamatani, 2018). Their size is from 0 to 1."""
    z = root.inverse(state.u - centre)
    power = (z.shape[1] + FREEDOM) / 2
    radius = FREEDOM + z.square().sum(1, keepdim=True)
    width = torch.distributions.Gamma(power, radius / 2, False).sample().rsqrt()
    z = (1 - step**2).sqrt() * z + step * width * torch.randn_like(z)
    new = density.state(centre + root.times(z), state.codes)
    back = power * ((FREEDOM + z.square().sum(1, keepdim=True)) / radius).log()
    return metropolis(state, new, gain(state, new, False) + back, None)
