"""What is known of a row: each cell is a point, an interval, or missing."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from probgen.maths import truncated
from probgen.maths.likelihoods import Likelihood


class Region:
    """A box for each of N rows, in float64. It is indexed by rows as a tensor is.

    Attributes:
        lower, upper: Equal at a point, and both infinite for a missing cell.
        middle: A point that stands for the cell, or 0 if it is missing.
    """

    def __init__(self, planes: Tensor) -> None:
        self.planes, self.device = planes, planes.device
        self.lower, self.middle, self.upper = planes.unbind(1)

    @classmethod
    def between(cls, lower: Tensor, middle: Tensor, upper: Tensor) -> Self:
        """Build one, in which a cell is missing where `middle` is NaN."""
        missing = middle.isnan()
        parts = zip((lower, middle, upper), (-math.inf, 0, math.inf), strict=True)
        return cls(torch.stack([v.double().masked_fill(missing, fill) for v, fill in parts], 1))

    def __len__(self) -> int:
        return len(self.planes)

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(self.planes[rows])

    def repeat_interleave(self, times: int, dim: int) -> Self:
        return type(self)(self.planes.repeat_interleave(times, dim))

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
        point = self.point
        cells = torch.where(point, likelihood.log_prob(self.middle.to(loc), loc, log_scale), 0)
        if likelihood.units is not None:
            return cells
        centre, inverse = loc.double(), (-log_scale.double()).exp()
        ends = (v.clamp(-truncated.FAR, truncated.FAR) for v in (self.lower, self.upper))
        mass = truncated.log_mass(*((end - centre) * inverse for end in ends))
        return torch.where(point, cells, mass.to(loc.dtype))


type Cells = "Tensor | Region"


def middle(x: Cells, like: Tensor) -> Tensor:
    """Return the rows that a network sees."""
    return x.middle.to(like.dtype) if isinstance(x, Region) else x
