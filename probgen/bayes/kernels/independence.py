"""Gradient-free Metropolis-Hastings steps, with proposals fitted to earlier draws."""

import torch
from torch import Tensor

from probgen.bayes.kernels.metric import Metric
from probgen.bayes.kernels.proposal import Proposal
from probgen.bayes.kernels.state import Density, State, log_density_ratio, metropolis

DF = 6


def independence_step(
    density: Density, state: State, proposal: Proposal, group_start: int | None = None
) -> tuple[State, Tensor]:
    """Take an independence sampler's step, which can cross between modes: jointly, or by group."""
    drawn = proposal.sample(len(state.u))
    u = torch.cat([state.u[:, : group_start or 0], drawn.flatten(1)], 1)
    new = density.state(u, state.codes)
    log_hastings = proposal.log_prob(
        state.u[:, group_start:].reshape(drawn.shape)
    ) - proposal.log_prob(drawn)
    return metropolis(
        state,
        new,
        log_density_ratio(state, new, group_start is not None) + log_hastings,
        group_start,
    )


def crank_nicolson(
    density: Density, state: State, centre: Tensor, metric: Metric, step: Tensor
) -> tuple[State, Tensor]:
    """Take a pCN step that is reversible for a Student t (Kamatani, 2018), of size 0 to 1."""
    z = metric.inverse(state.u - centre)
    power = (z.shape[1] + DF) / 2
    radius = DF + z.square().sum(1, keepdim=True)
    scale = torch.distributions.Gamma(power, radius / 2, False).sample().rsqrt()
    z = (1 - step**2).sqrt() * z + step * scale * torch.randn_like(z)
    new = density.state(centre + metric.times(z), state.codes)
    log_hastings = power * ((DF + z.square().sum(1, keepdim=True)) / radius).log()
    return metropolis(state, new, log_density_ratio(state, new, False) + log_hastings, None)
