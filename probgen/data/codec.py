"""The map between a user's rows and a chain's internal coordinates.

    the data's units -> codes -> standardization -> warp -> whitening -> internal coordinates

All but the whitening act on each cell alone and rise, so they take boxes to boxes.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probgen.data.arrays import cell_name, check_finite, has_gaps, in_pieces
from probgen.data.codes import LABEL_SHARE, Codes
from probgen.data.schema import Schema
from probgen.data.transforms import Standardization, Warp, Whitening
from probgen.maths.cells import Cells
from probgen.maths.tensors import sum_cells


class Codec(nn.Module):
    """A schema and its transforms. It is immutable: fitting makes another.

    Attributes:
        codes: Those of the schema's table, unless all its columns are plain real numbers.
    """

    def __init__(
        self,
        schema: Schema,
        standardization: Standardization | None = None,
        warp: Warp | None = None,
        whitening: Whitening | None = None,
    ) -> None:
        super().__init__()
        self.schema, self.shape, self.likelihood = schema, schema.shape, schema.likelihood
        codes = schema.table and Codes(schema.table.columns)
        self.codes = codes if codes and not codes.trivial else None
        fixed = self.likelihood.units or ()
        self.standardization = standardization or Standardization.uniform(self.shape, *fixed)
        self.warp, self.whitening = warp or Warp(), whitening or Whitening()
        self.to(self.device)

    def replace(self, **changes: Any) -> Codec:
        """Return a codec with another schema, or other transforms."""
        names = ("schema", "standardization", "warp", "whitening")
        return Codec(**{name: getattr(self, name) for name in names} | changes)

    def standardizing(self, batches: Iterable[Tensor], columns: list[str | int] | None) -> Codec:
        """Return the codec that just standardises these checked rows, if the likelihood lets it."""
        schema = self.schema if self.schema.table else replace(self.schema, columns=columns)
        pieces = (rows.to(self.device) for x in batches for rows in in_pieces(x))
        before = self.standardization
        if self.learns_units:
            return Codec(schema, before.fitted_to(self.coded(x, 0.5).to(x.dtype) for x in pieces))
        bits = torch.finfo(next(pieces).dtype).bits
        return Codec(schema, Standardization(before.shift, before.scale, bits))

    @property
    def device(self) -> torch.device:
        return self.standardization.shift.device

    @property
    def learns_units(self) -> bool:
        """Whether its transforms depend on the data, and not only on the likelihood."""
        return self.likelihood.units is None

    @property
    def fitted(self) -> bool:
        return self.standardization.precision > 0

    @property
    def dim(self) -> int:
        """The number of free cells. A constant one is 0 internally, and has no density."""
        return self.standardization.dim

    @property
    def free(self) -> Tensor:
        """Marks the cells that are not constant."""
        return self.standardization.scale > 0

    @property
    def mask(self) -> Tensor | None:
        """`free`, or None if no cell needs masking."""
        return self.standardization.free

    @property
    def has_intervals(self) -> bool:
        """Whether some values stand for intervals."""
        return self.codes is not None and self.codes.intervals

    def needs_boxes(self, x: Tensor, gaps: bool | None = None) -> bool:
        """Whether rows may be more than points. They are searched for `gaps` if that is None."""
        return self.has_intervals or (has_gaps(x) if gaps is None else gaps)

    def sum_cells(self, values: Tensor) -> Tensor:
        """Sum over the free cells of each row."""
        return sum_cells(values, len(self.shape), self.mask)

    # Encoding. A row that breaks a constant column can never be drawn, so its Jacobian is zero.

    def encode(self, x: Tensor, dtype: torch.dtype, *, gaps: bool | None = None) -> Cells:
        """Return all that is known of rows: `boxes` if they need them, and otherwise `points`."""
        return self.boxes(x) if self.needs_boxes(x, gaps) else self.points(x, dtype)

    def boxes(self, x: Tensor) -> Cells:
        """Return rows as boxes, before any whitening. Only the points count in the Jacobian."""
        lower, middle, upper = (x, x, x) if self.codes is None else self.codes.bounds(x)
        counted, gains = ~x.isnan(), x.new_zeros((), dtype=torch.float64)
        if self.codes is not None:
            gains, counted = self.codes.log_slopes(x)
        middle, slopes = self.warp(self.standardization(middle))
        if self.learns_units:
            gains = gains - self.standardization.log_scale
        gains = gains if slopes is None else gains + slopes.log()
        log_jacobian = self._possible(self.sum_cells(torch.where(counted, gains, 0)), x)
        # A constant cell is the point 0, though its ends were infinite.
        lower, upper = (self.warped(v).nan_to_num(0, math.inf, -math.inf) for v in (lower, upper))
        return Cells.boxes(lower, middle.masked_fill(x.isnan(), math.nan), upper, log_jacobian)

    def points(self, x: Tensor, dtype: torch.dtype, u: Tensor | float | None = None) -> Cells:
        """Return whole rows as internal points, a share u through each interval, or at random.

        The Jacobian includes the intervals' widths, so it turns a density at the point into a
        bound on their mass. That is uniform dequantisation.
        """
        y, total = x, self.standardization.log_det
        total = total + self.whitening.log_det if self.learns_units else torch.zeros_like(total)
        if self.codes is not None:
            y, log_slopes = self.codes.dequantized(x, self._shares(x, u))
            total = total + self.sum_cells(log_slopes)
        if not all(v.is_identity for v in (self.standardization, self.warp, self.whitening)):
            y, slopes = self.warp(self.standardization(y))
            total = total if slopes is None else total + self.sum_cells(slopes.log())
            y = self.whitening(y)
        batch = y.shape[: y.ndim - len(self.shape)]
        return Cells.points(y.to(dtype), self._possible(total.expand(batch), x))

    def coded(
        self, x: Tensor, u: Tensor | float | None = None, label_share: float = LABEL_SHARE
    ) -> Tensor:
        """Take rows through the codes alone, to the point that `points` would pick."""
        if self.codes is None:
            return x
        return self.codes.dequantized(x, self._shares(x, u), label_share)[0]

    def warped(self, coded: Tensor) -> Tensor:
        """Take coded rows as far as the whitening, in float64."""
        return self.warp(self.standardization(coded))[0]

    def _shares(self, x: Tensor, u: Tensor | float | None) -> Tensor | float:
        if u is not None:
            return u
        return torch.rand_like(x, dtype=torch.float64) if self.has_intervals else 0.5

    def _possible(self, log_jacobian: Tensor, x: Tensor) -> Tensor:
        if self.mask is None:
            return log_jacobian
        broken = sum_cells(self.off_constants(x), len(self.shape)) > 0
        return log_jacobian.masked_fill(broken, -math.inf)

    # Decoding.

    def decode(self, internal: Tensor, *, draws: bool = True) -> Tensor:
        """Map to the data's units and precision. Draws come back exactly on their grid."""
        x = self.standardization.inverse(self.warp.inverse(self.whitening.inverse(internal)))
        if self.codes is not None:
            x = self.codes.values(x, rounded=draws)
        x = x.to(self._dtype(internal))
        return x.round() if draws and self.likelihood.levels else x

    def _dtype(self, like: Tensor) -> torch.dtype:
        dtypes = {32: torch.float32, 64: torch.float64}
        return dtypes.get(self.standardization.precision, like.dtype)

    # The support.

    def check(self, x: Tensor, what: str = "x", *, training: bool, gaps: bool = True) -> None:
        """Raise ValueError unless every value is one that the model can draw, or is missing."""
        missing = check_finite(x, what, self.schema.columns, gaps=gaps)
        before = 0
        for rows in in_pieces(x):
            self.likelihood.check(rows.nan_to_num(0) if missing else rows, training=training)
            if (outside := self.outside(rows)) is not None:
                row, cell = outside.flatten(1).nonzero()[0].tolist()
                place = f"Row {before + row} of {what} (counting from 0)"
                raise ValueError(f"{place} {self.refusal(rows[row], cell)}")
            before += len(rows)

    def outside(self, x: Tensor) -> Tensor | None:
        """Mark the cells that are outside their column's support, if there are any."""
        if self.codes is None:
            return None
        outside = self.codes.outside(x.to(self.device)).to(x.device)
        return outside if outside.any() else None

    def refusal(self, row: Tensor, cell: int) -> str:
        """Say why a row's cell, counted in the flattened row, is outside its support."""
        index = [int(i) for i in np.unravel_index(cell, self.shape)]
        remedy = "with the type real for it" if self.schema.columns else "on floats"
        return (
            f"holds {float(row.flatten()[cell]):g} in {cell_name(index, self.schema.columns)}, "
            f"which is {self.schema.cell_types[cell]}. If that can happen, fit again {remedy}."
        )

    def off_constants(self, x: Tensor) -> Tensor:
        """Mark the cells of x that should hold a constant and do not, by more than rounding."""
        constant, coded = self.standardization.shift, self.coded(x, 0.5).double()
        same = ((coded - constant).abs() <= 1e-13 * constant.abs()) | (coded == constant.float())
        if self._dtype(x) == torch.float32:  # The constant may itself have been rounded.
            same = same | (coded.float() == constant.float())
        return ~self.free & ~same & ~x.isnan()
