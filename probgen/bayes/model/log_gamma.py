"""The gamma family's laws in unconstrained coordinates, worked out in logs.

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
        """Return the mode, and the standard deviation that the curvature there implies."""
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


def unconstrained(law: Distribution) -> LogGamma | LogitBeta | None:
    """Return the law of what `biject_to` maps onto this one, if it is of the family."""
    if isinstance(law, Gamma):
        return LogGamma(law.concentration.double(), law.rate.double())
    if isinstance(law, Beta):
        return LogitBeta(law.concentration1.double(), law.concentration0.double(), 0.0)
    if isinstance(law, Dirichlet):  # Each break of the stick is a beta, shifted to centre on 0.
        a = law.concentration.double()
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
