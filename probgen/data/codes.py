"""From a table's numbers to a continuous space in which every cell is a point or an interval.

A rounded number, a count, a label or an ordinal value's rank is the interval of all that rounds to
it. A spike is given an interval by pushing the larger values up. Then a support with ends is
stretched over the whole line: by the logit between two ends, or by the inverse of a softplus above
one. So any point of the space stands for a possible value, and no mass piles up at an end.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from probgen.data.columns import Column
from probgen.maths.precision import KeepsPrecision

# Models are trained on this middle share of a label's interval, so that few of their draws stray
# into the next one.
LABEL_SHARE = 0.25
_NEVER = 1e300  # Where the spikes that a column lacks are said to be.


class Codes(KeepsPrecision):
    """The map for all columns at once. Its tensors have shape (D,), or (spikes, D).

    Attributes:
        intervals: Whether any value is an interval.
        ordinal, levels: The places of the K ordinal columns of numbers, and their values, (K, L).
    """

    step: Tensor
    per_unit: Tensor
    least: Tensor
    most: Tensor
    at: Tensor
    width: Tensor
    labelled: Tensor
    above: Tensor
    between: Tensor
    floor: Tensor
    size: Tensor
    slack: Tensor
    ordinal: Tensor
    levels: Tensor
    tolerance: Tensor

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()

        def of(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.float64, device="cpu")

        labels = of([len(c.labels or c.levels) for c in columns])
        step, labelled = (
            of([1 if c.levels else c.step for c in columns]) * (labels != 1),
            labels > 0,
        )
        ordinal = [c for c in columns if c.levels]
        longest = max((len(c.levels) for c in ordinal), default=0)
        levels = of([c.levels + [_NEVER] * (longest - len(c.levels)) for c in ordinal])
        levels, grids = levels.view(len(ordinal), longest), of([c.step for c in ordinal])
        eps = of([2.0 ** (-24 if c.dtype.lower() == "float32" else -50) for c in columns])
        low = of([-math.inf if c.low is None else c.low for c in columns])
        high = of([math.inf if c.high is None else c.high for c in columns])
        # The ends of a grid are its outermost points within the support.
        least = torch.where(step > 0, (low / step - 1e-9).ceil() * step, low)
        most = torch.where(step > 0, (high / step + 1e-9).floor() * step, high)
        n = max(len(c.spikes) for c in columns)
        spikes = [[*sorted(c.spikes), *[[_NEVER, 0]] * (n - len(c.spikes))] for c in columns]
        at, width = of(spikes).view(len(columns), n, 2).permute(2, 1, 0)
        between = high.isfinite()
        span = most - least + step + width.sum(0)
        tensors = {
            "step": step,
            # 7 / 100 is the number that "0.07" is read as, and 7 * 0.01 is not.
            "per_unit": of([10.0 ** (6 * (c.step % 1 > 0)) for c in columns]),
            "least": torch.where(labelled, 0, least),
            "most": torch.where(labelled, labels - 1, most),
            "at": at,
            "width": width,
            "labelled": labelled,
            "above": low.isfinite() & ~between,
            "between": between,
            "floor": (least - step / 2).nan_to_num(0, 0, 0),
            "size": torch.where(between, span, of([c.bend for c in columns])),
            "slack": eps * at.abs(),
            "ordinal": of([i for i, c in enumerate(columns) if c.levels]).long(),
            "levels": levels,
            # A level may have been through float32, but is never taken for the next on its grid.
            "tolerance": (2.0**-23 * levels.abs()).minimum(grids[:, None] / 4),
        }
        for name, values in tensors.items():
            self.register_buffer(name, values, persistent=False)
        self.intervals = bool(step.any()) or n > 0
        self._above, self._between = bool(self.above.any()), bool(between.any())
        self.trivial = not (self.intervals or self._above or self._between)

    def outside(self, x: Tensor) -> Tensor:
        """Mark the cells that lie outside their column's support."""
        x = self._ranks(x)
        _, width = self._stretched(x)
        point = (width == 0) & ~self.labelled & ((x == self.least) | (x == self.most))
        return point | (x < self.least - self.step / 2) | (x > self.most + self.step / 2)

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lower end, the middle and the upper end of each cell's code."""
        x = self._ranks(x)
        start, width = self._stretched(x)
        lower, middle, upper = (self._opened(start + u * width)[0] for u in (0, 0.5, 1))
        # The first and last values take the tails.
        first = (width > 0) & (x <= self.least + self.step / 4)
        last = (width > 0) & (x >= self.most - self.step / 4)
        return lower.masked_fill(first, -math.inf), middle, upper.masked_fill(last, math.inf)

    def dequantized(
        self, x: Tensor, u: Tensor | float, share: float = LABEL_SHARE
    ) -> tuple[Tensor, Tensor]:
        """Return the code a share u of the way through each cell, and the log of d code / du.

        For a cell that is a point, that is the log of d code / dx.
        """
        start, width = self._stretched(self._ranks(x))
        used = torch.where(self.labelled, share * width, width)
        code, log_slope = self._opened(start + width / 2 + (u - 0.5) * used)
        return code, log_slope + torch.where(width > 0, used, 1).log()

    def log_slopes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return log d code / dx in the middle of each cell, and whether the cell is a point."""
        start, width = self._stretched(self._ranks(x))
        return self._opened(start + width / 2)[1], (width == 0) & ~x.isnan()

    def values(self, code: Tensor, *, rounded: bool) -> Tensor:
        """Return the numbers that codes stand for. Unless rounded, they are continuous."""
        y = code
        if self._above:
            y = torch.where(
                self.above, self.floor + self.size * softplus(code / self.size, 1, 40), y
            )
        if self._between:
            y = torch.where(self.between, self.floor + self.size * code.sigmoid(), y)
        for at, width in zip(self.at, self.width, strict=True):
            y = torch.where(y > at + width, y - width, torch.minimum(y, at))
        if rounded:
            y = self._snapped(y)
        return self._at_ranks(y.clamp(self.least, self.most)) + 0  # Which turns -0.0 into 0.0.

    def _ranks(self, x: Tensor) -> Tensor:
        """Replace each ordinal value by its rank, or by -1 if it is none of its column's levels."""
        if not len(self.ordinal):
            return x
        x = x.double()
        cells = x[..., self.ordinal]
        flat = cells.reshape(-1, len(self.ordinal)).T.contiguous()
        rank = torch.searchsorted((self.levels[:, 1:] + self.levels[:, :-1]) / 2, flat)
        near = (flat - self.levels.gather(1, rank)).abs() <= self.tolerance.gather(1, rank)
        ranks = torch.where(near, rank, -1).T.reshape(cells.shape).double()
        return x.index_copy(-1, self.ordinal, ranks.masked_fill(cells.isnan(), math.nan))

    def _at_ranks(self, y: Tensor) -> Tensor:
        """Undo `_ranks`, along straight lines between whole ones."""
        if not len(self.ordinal):
            return y
        rank, rows = y[..., self.ordinal], torch.arange(len(self.ordinal), device=y.device)
        known = rank.nan_to_num(0)
        below, above = (self.levels[rows, end.long()] for end in (known.floor(), known.ceil()))
        return y.index_copy(-1, self.ordinal, below + rank.frac() * (above - below))

    def _snapped(self, x: Tensor) -> Tensor:
        whole = (
            (x.detach() / self.step).round() * (self.step * self.per_unit).round() / self.per_unit
        )
        return torch.where(self.step > 0, whole, x)

    def _stretched(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return where each cell starts once spikes have their room, and its width."""
        x = self._snapped(x.double())
        start, width = x - self.step / 2, self.step.expand_as(x)
        for at, room, slack in zip(self.at, self.width, self.slack, strict=True):
            # With no grid to snap to, a spike may have been rounded by text or by float32.
            near = ((x - at).abs() <= slack) | (x == at.float())
            on = torch.where(self.step > 0, x == self._snapped(at), near)
            start, width = start + room * ((x > at) & ~on), width + room * on
        return start, width

    def _opened(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Stretch the supports over the whole line. Returns the code and its log slope."""
        code, log_slope = y, torch.zeros_like(y)
        distance = ((y - self.floor) / self.size).clamp(min=1e-300)
        if self._above:
            gap = (-(-distance).expm1()).log()
            code = torch.where(self.above, y - self.floor + self.size * gap, code)
            log_slope = torch.where(self.above, -gap, log_slope)
        if self._between:
            up, down = distance.log(), (-distance.clamp(max=1 - 1e-16)).log1p()
            code = torch.where(self.between, up - down, code)
            log_slope = torch.where(self.between, -up - down - self.size.log(), log_slope)
        return code, log_slope
