"""Gamma, beta and Dirichlet densities in unconstrained coordinates, computed in log space.

With a small concentration, as in Gamma(0.001, 0.001), most of the mass lies nearer to an end of the
support than a float can tell. Going through the value would lose it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Beta, Dirichlet, Distribution, Gamma
from torch.nn.functional import logsigmoid

MAX_CONCENTRATION = 1e12  # Beyond it, terms cancel and leave only their rounding errors.


class LogGamma(NamedTuple):
    """log(g), for g ~ Gamma(a, rate)."""

    a: Tensor
    rate: Tensor

    def sample(self) -> Tensor:
        return _log_gamma(self.a) - self.rate.log()

    def log_prob(self, u: Tensor) -> Tensor:
        scaled = u + self.rate.log()
        return self.a * scaled - scaled.exp() - _lgamma(self.a)

    def laplace(self) -> tuple[Tensor, Tensor]:
        """Return the mode and the standard deviation of the Laplace approximation."""
        return (self.a / self.rate).log(), self.a.rsqrt()


class LogitBeta(NamedTuple):
    """shift + logit(p), for p ~ Beta(a, b)."""

    a: Tensor
    b: Tensor
    shift: Tensor | float

    def sample(self) -> Tensor:
        return self.shift + _log_gamma(self.a) - _log_gamma(self.b)

    def log_prob(self, u: Tensor) -> Tensor:
        logit, (a, b, _) = u - self.shift, self
        return (
            a * logsigmoid(logit)
            + b * logsigmoid(-logit)
            + _lgamma(a + b)
            - a.lgamma()
            - b.lgamma()
        )

    def laplace(self) -> tuple[Tensor, Tensor]:
        return self.shift + (self.a / self.b).log(), (1 / self.a + 1 / self.b).sqrt()


def unconstrained(dist: Distribution) -> LogGamma | LogitBeta | None:
    """Return the distribution in `biject_to`'s coordinates, if this one is of the family."""
    if isinstance(dist, Gamma):
        return LogGamma(dist.concentration.double(), dist.rate.double())
    if isinstance(dist, Beta):
        return LogitBeta(dist.concentration1.double(), dist.concentration0.double(), 0.0)
    if isinstance(dist, Dirichlet):  # Each break of the stick is a beta, shifted to centre on 0.
        a = dist.concentration.double()
        rest = a.flip(-1).cumsum(-1).flip(-1)[..., 1:]
        left = torch.arange(rest.shape[-1], 0, -1, dtype=a.dtype, device=a.device)
        return LogitBeta(a[..., :-1], rest, left.log())
    return None


def _lgamma(a: Tensor) -> Tensor:
    return a.lgamma().where(a < MAX_CONCENTRATION, torch.nan)


def _log_gamma(a: Tensor) -> Tensor:
    """A Gamma(a) draw is a Gamma(a + 1) draw times a uniform one to the power 1 / a."""
    a = a + 0 * torch.rand(a.shape, dtype=a.dtype, device=a.device)  # One for each draw of a vmap.
    return Gamma(a + 1, 1, validate_args=False).sample().log() + torch.rand_like(a).log() / a
