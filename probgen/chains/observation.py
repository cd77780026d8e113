"""p(x | z) as a distribution over rows in the data's own units."""

from typing import Any

import torch
from numpy.polynomial.hermite_e import hermegauss
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from probgen.chains.mapping import mappable
from probgen.data.codec import Codec
from probgen.maths.cells import Cells

NODES = 32


class Observation(TorchDistribution):
    """The likelihood of a row, given the decoder's output in internal coordinates.

    It scores the mass of a row's intervals, or with `u`, a bound from one point in each.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self, codec: Codec, loc: Tensor, log_scale: Tensor, u: Tensor | None = None
    ) -> None:
        self.codec, self._loc, self._log_scale, self.u = codec, loc, log_scale, u
        batch = loc.shape[: loc.ndim - len(codec.shape)]
        super().__init__(batch, torch.Size(codec.shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.codec.likelihood.support, len(self.event_shape))

    @property
    def mean(self) -> Tensor:
        mean = self.codec.likelihood.mean(self._loc, self._log_scale)
        return self.codec.decode(mean, draws=False)

    @property
    def variance(self) -> Tensor:
        """That of each cell before any rounding, by Gauss-Hermite quadrature."""
        if not self.codec.likelihood.takes_noise:
            return self.mean * (1 - self.mean)
        if not self.codec.whitening.is_identity:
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
        return Observation(self.codec, loc, self._log_scale, self.u)

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        loc = self._loc.expand(self._extended_shape(sample_shape))
        return self.codec.decode(self.codec.likelihood.sample(loc, self._log_scale))

    def smooth(self, noise: Tensor) -> Tensor:
        """Return the draw that standard normal noise makes, before any rounding."""
        cells = self.codec.likelihood.smooth(self._loc, self._log_scale, noise)
        return self.codec.decode(cells, draws=False)

    def log_prob(self, value: Tensor) -> Tensor:
        codec, dtype = self.codec, self._loc.dtype
        cells = codec.encode(value, dtype) if self.u is None else codec.points(value, dtype, self.u)
        with mappable(not cells.all_points or bool(codec.likelihood.levels)):
            internal = log_likelihood(codec, cells, self._loc, self._log_scale)
        return (internal + cells.log_jacobian).to(internal.dtype)


def log_likelihood(codec: Codec, cells: Cells, loc: Tensor, log_scale: Tensor) -> Tensor:
    """Return log p(x | z) per row, in internal coordinates."""
    return codec.sum_cells(cells.log_prob(codec.likelihood, loc, log_scale))
