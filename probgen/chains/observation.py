"""p(x | z) as a distribution over rows in the data's own units."""

from typing import Any

import torch
from numpy.polynomial.hermite_e import hermegauss
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from probgen.chains.mapping import mappable
from probgen.data.rows import RowSpace
from probgen.maths.region import Cells, Region
from probgen.maths.tensors import sum_cells

NODES = 32


class Observation(TorchDistribution):
    """The likelihood of a row, given the decoder's output in internal coordinates.

    It scores the mass of a row's intervals, or with `u`, a bound from one point in each.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self, space: RowSpace, loc: Tensor, log_scale: Tensor, u: Tensor | None = None
    ) -> None:
        self.space, self._loc, self._log_scale, self.u = space, loc, log_scale, u
        batch = loc.shape[: loc.ndim - len(space.shape)]
        super().__init__(batch, torch.Size(space.shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.space.likelihood.support, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        mean = self.space.likelihood.mean(self._loc, self._log_scale)
        return self.space.to_data(mean, draws=False)

    @property
    def variance(self) -> Tensor:
        """That of each cell before any rounding, by Gauss-Hermite quadrature."""
        if not self.space.likelihood.takes_noise:
            return self.mean * (1 - self.mean)
        if len(self.space.units.whitening):
            raise NotImplementedError("Whitened cells are dependent. Take the variance of draws.")
        nodes, weights = (self._loc.new_tensor(v) for v in hermegauss(NODES))
        cells = torch.stack([self.smooth(z.expand_as(self._loc)).double() for z in nodes], -1)
        weights = (weights / weights.sum()).double()
        return ((cells - (cells @ weights)[..., None]).square() @ weights).to(self.mean)

    @property
    def internal(self) -> tuple[Tensor, Tensor]:
        """The decoder's output and its log scale."""
        return self._loc, self._log_scale

    def expand(self, batch_shape: Any, _instance: Any = None) -> Any:
        loc = self._loc.expand(torch.Size(batch_shape) + self.event_shape)
        return Observation(self.space, loc, self._log_scale, self.u)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc = self._loc.expand(self._extended_shape(sample_shape))
        return self.space.to_data(self.space.likelihood.sample(loc, self._log_scale))

    def smooth(self, noise: Tensor) -> Tensor:
        """Return the draw that standard normal noise makes, before any rounding."""
        cells = self.space.likelihood.smooth(self._loc, self._log_scale, noise)
        return self.space.to_data(cells, draws=False)

    def log_prob(self, value: Tensor) -> Tensor:
        x = self.space.internal(value, self._loc.dtype, self.u)
        with mappable(isinstance(x, Region) or bool(self.space.likelihood.levels)):
            internal = log_likelihood(self.space, x, self._loc, self._log_scale)
        return self.space.to_data_density(internal, value, self.u)


def log_likelihood(space: RowSpace, x: Cells, loc: Tensor, log_scale: Tensor) -> Tensor:
    """Return log p(x | z) per row, in internal coordinates."""
    if isinstance(x, Region):
        cells = x.log_prob(space.likelihood, loc, log_scale)
    else:
        cells = space.likelihood.log_prob(x, loc, log_scale)
    return sum_cells(cells, len(space.shape), space.units.free)
