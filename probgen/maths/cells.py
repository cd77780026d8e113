"""The one form of a row below the public classes: each cell is a point, an interval, or missing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from probgen.maths import truncated
from probgen.maths.likelihoods import Likelihood


@dataclass(frozen=True, slots=True)
class Cells:
    """A box for each of N rows. It is indexed by rows, as a tensor is.

    If every cell is known to be a point, the three bounds are one tensor, which costs nothing.

    Attributes:
        lower, upper: Equal at a point, and both infinite for a missing cell.
        middle: A point that stands for the cell, or 0 if it is missing.
        log_jacobian: What each row's log-likelihood gains from these coordinates to the data's.
    """

    lower: Tensor
    middle: Tensor
    upper: Tensor
    log_jacobian: Tensor

    @classmethod
    def points(cls, x: Tensor, log_jacobian: Tensor | None = None) -> Self:
        return cls(x, x, x, x.new_zeros(len(x)) if log_jacobian is None else log_jacobian)

    @classmethod
    def boxes(
        cls, lower: Tensor, middle: Tensor, upper: Tensor, log_jacobian: Tensor | None = None
    ) -> Self:
        """Return boxes in float64, in which a cell is missing where `middle` is NaN."""
        missing = middle.isnan()
        pairs = zip((lower, middle, upper), (-math.inf, 0, math.inf), strict=True)
        lower, middle, upper = (v.double().masked_fill(missing, fill) for v, fill in pairs)
        log_jacobian = middle.new_zeros(len(middle)) if log_jacobian is None else log_jacobian
        return cls(lower, middle, upper, log_jacobian)

    @classmethod
    def with_gaps(cls, x: Tensor) -> Self:
        """Return points, with a missing cell for each NaN."""
        return cls.boxes(x, x, x)

    @classmethod
    def cat(cls, pieces: Sequence[Cells]) -> Self:
        middle = torch.cat([cells.middle for cells in pieces])
        log_jacobian = torch.cat([cells.log_jacobian for cells in pieces])
        if all(cells.all_points for cells in pieces):
            return cls.points(middle, log_jacobian)
        lower, upper = torch.cat([c.lower for c in pieces]), torch.cat([c.upper for c in pieces])
        return cls(lower, middle, upper, log_jacobian)

    def map_rows(self, function: Callable[[Tensor], Tensor]) -> Cells:
        """Select, repeat or move rows."""
        return self._mapped(function, function(self.log_jacobian))

    def map_bounds(self, function: Callable[[Tensor], Tensor]) -> Cells:
        """Select or shift columns."""
        return self._mapped(function, self.log_jacobian)

    def _mapped(self, function: Callable[[Tensor], Tensor], log_jacobian: Tensor) -> Cells:
        if self.all_points:
            return Cells.points(function(self.middle), log_jacobian)
        return Cells(*map(function, (self.lower, self.middle, self.upper)), log_jacobian)  # type: ignore[call-arg]

    def __len__(self) -> int:
        return len(self.middle)

    def __getitem__(self, rows: Any) -> Cells:
        return self.map_rows(lambda v: v[rows])

    def repeat_interleave(self, times: int, dim: int) -> Cells:
        return self.map_rows(lambda v: v.repeat_interleave(times, dim))

    def columns(self, kept: Tensor) -> Cells:
        return self.map_bounds(lambda v: v[..., kept])

    def cpu(self) -> Cells:
        return self.map_rows(Tensor.cpu)

    @property
    def all_points(self) -> bool:
        """Whether that is known without looking at the cells."""
        return self.lower is self.upper

    @property
    def point(self) -> Tensor:
        return self.lower == self.upper

    @property
    def missing(self) -> Tensor:
        return (self.lower == -math.inf) & (self.upper == math.inf)

    @property
    def exact(self) -> Tensor:
        """Marks the cells that are points or missing, where a Gaussian has closed forms."""
        return self.point | self.missing

    def log_prob(self, likelihood: Likelihood, loc: Tensor, log_scale: Tensor) -> Tensor:
        """Return each cell's log density or log mass. Only a Gaussian's can be an interval."""
        density = likelihood.log_prob(self.middle.to(loc.dtype), loc, log_scale)
        if self.all_points:
            return density
        if likelihood.units is not None:
            return torch.where(self.point, density, 0)
        centre, inverse = loc.double(), (-log_scale.double()).exp()
        ends = (v.clamp(-truncated.FAR, truncated.FAR) for v in (self.lower, self.upper))
        mass = truncated.log_mass(*((end - centre) * inverse for end in ends))
        return torch.where(self.point, density, mass.to(loc.dtype))
