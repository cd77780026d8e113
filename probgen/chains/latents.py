"""The distributions of latent sites."""

from typing import Any

from pyro.distributions import Normal, TorchDistribution
from torch import Tensor


def normal(loc: Tensor, scale: Tensor, event_dim: int, free: Tensor | None = None) -> Any:
    """Return a diagonal Gaussian whose density counts only the free cells."""
    cells = Normal(loc, scale)
    return (cells if free is None else cells.mask(free)).to_event(event_dim)


class WithoutKL(TorchDistribution):
    """A distribution for which no closed-form KL is known, so that none is wrongly taken."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, base: TorchDistribution) -> None:
        self.base_dist = base
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base_dist.support

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        return WithoutKL(self.base_dist.expand(batch_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value)
