"""What one row of data is: its shape, its columns, its likelihood and its units.

Rows in the data's units are numbers, with NaN in a missing cell. A table's go through its `Codes`
and then, as any others do, through the `Units`.
"""

import math
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
lazy from pandas import DataFrame

from probgen.checks import check_int
from probgen.data.arrays import (
    Data,
    as_frame,
    as_tensor,
    cell_name,
    check_finite,
    column_names,
    has_gaps,
    in_pieces,
)
from probgen.data.codes import LABEL_SHARE, Codes
from probgen.data.table import Table
from probgen.data.units import Units
from probgen.maths.likelihoods import Likelihood
from probgen.maths.region import Cells, Region
from probgen.maths.tensors import sum_cells

MAX_CELLS = 1 << 24


class RowSpace(nn.Module):
    """Reads users' rows, and writes results as they gave them.

    Attributes:
        table: The types of a DataFrame's columns, if the likelihood left them open.
        codes: The table's, unless all its columns are plain real numbers.
    """

    def __init__(self, shape: int | Sequence[int], likelihood: Likelihood) -> None:
        super().__init__()
        sizes = shape if isinstance(shape, Sequence) else [shape]
        if len(sizes) == 0 or not all(isinstance(size, Real) for size in sizes):
            raise ValueError(
                "The first argument is the shape of one row, such as (8,) or (1, 28, 28). "
                "To build a model from data, call from_data(data) on its class."
            )
        self.shape = tuple(check_int("Each size in shape", size) for size in sizes)
        if math.prod(self.shape) > MAX_CELLS:
            raise ValueError(f"Rows of shape {self.shape} exceed the limit of {MAX_CELLS} cells.")
        self.likelihood = likelihood
        self.units = Units(self.shape, likelihood.units)
        self.columns: list[str | int] | None = None
        self.table: Table | None = None
        self.codes: Codes | None = None

    def set_table(self, table: Table) -> None:
        if (len(table.columns),) != self.shape:
            raise ValueError(
                f"The model has rows of shape {self.shape}, but the data has {len(table.columns)} "
                f"columns to model. Build it with from_data(data).\n{table}"
            )
        codes = Codes(table.columns).to(self.units.shift.device)
        self.table, self.columns, self.codes = table, table.names, None if codes.trivial else codes

    def infer_table(self, data: Any, fixed_scale: float | None) -> None:
        """Take the types of a DataFrame's columns, unless the likelihood gives all cells one."""
        self.table = self.codes = self.columns = None  # A call that was refused may have left some.
        if self.likelihood.units is not None or column_names(data) is None:
            return
        table = Table.infer(data, plain=fixed_scale is not None)
        if table.left_out and data.shape[1:] == self.shape:  # The shape says that they are wanted.
            numeric = {str(name) for name in data.select_dtypes("number")} & set(table.left_out)
            table = Table.infer(data, dict.fromkeys(numeric, "real"), plain=fixed_scale is not None)
        self.set_table(table)

    # The user's side.

    def read(
        self, data: Any, what: str = "x", *, convert: bool = True, new_labels: bool = False
    ) -> Tensor:
        """Return data as a tensor of shape (N, *shape), in its own units."""
        if self.table is not None and (frame := as_frame(data, self.table.names)) is not None:
            data = self.table.numbers(frame, what, new_labels=new_labels)
        x = as_tensor(data, what, self.columns, convert=convert)
        if x.ndim == 1 and self.shape == (1,):
            x = x[:, None]
        if x.shape[1:] != self.shape:
            hint = (
                "For a single row, add a first dim: x[None]."
                if x.shape == self.shape
                else "Reshape it, or build the model for these rows with from_data(data)."
            )
            raise ValueError(
                f"{what} has shape {tuple(x.shape)}, but the model needs rows first: "
                f"(N, {', '.join(map(str, self.shape))}). {hint}"
            )
        if len(x) == 0:
            raise ValueError(f"{what} has no rows. Pass at least one.")
        return x

    def check(self, x: Tensor, what: str = "x", *, training: bool, gaps: bool = True) -> None:
        """Raise ValueError unless every value is one that the model can draw, or is missing."""
        missing = check_finite(x, what, self.columns, gaps=gaps)
        before = 0
        for rows in in_pieces(x):
            self.likelihood.check(rows.nan_to_num(0) if missing else rows, training=training)
            if (outside := self.outside(rows)) is not None:
                row, cell = outside.nonzero()[0].tolist()
                place = f"Row {before + row} of {what} (counting from 0)"
                raise ValueError(f"{place} {self.refusal(rows[row], cell)}")
            before += len(rows)

    def outside(self, x: Tensor) -> Tensor | None:
        """Mark the cells that are outside their column's support, if there are any."""
        if self.codes is None:
            return None
        found = self.codes.outside(x.to(self.codes.step.device)).to(x.device)
        return found if found.any() else None

    def refusal(self, row: Tensor, cell: int) -> str:
        assert self.table is not None
        return (
            f"holds {float(row[cell]):g} in {cell_name([cell], self.columns)}, which is "
            f"{self.table.columns[cell]}. If that can happen, fit again with the type real for it."
        )

    def write(self, x: Tensor, *, draws: bool = True) -> Data:
        """Return rows as a DataFrame if the model was built from one."""
        if self.table is not None:
            return self.table.frame(x.cpu().numpy(), draws=draws)
        if self.columns is None:
            return x
        return DataFrame(x.cpu().numpy(), columns=self.columns)

    # The chain's side.

    def learn(self, batches: Iterable[Tensor], columns: list[str | int] | None) -> None:
        """Set the units and the column names from checked rows."""
        units = Units(self.shape, self.likelihood.units).to(self.units.shift.device)
        pieces = (rows.to(units.shift.device) for x in batches for rows in in_pieces(x))
        units.learn(self.coded(x, 0.5).to(x.dtype) for x in pieces)
        if units.dim == 0:
            raise ValueError(
                "Every column of the data is constant, so there is nothing to model. "
                "Pass at least two different rows."
            )
        self.units.load_state_dict(units.state_dict())
        self.columns = self.columns if self.table else columns

    @property
    def intervals(self) -> bool:
        """Whether some values stand for intervals."""
        return self.codes is not None and self.codes.intervals

    def is_region(self, x: Tensor, gaps: bool | None = None) -> bool:
        """Whether rows may be more than points. They are searched for `gaps` if that is None."""
        return self.intervals or (has_gaps(x) if gaps is None else gaps)

    def coded(
        self, x: Tensor, u: Tensor | float | None = None, share: float = LABEL_SHARE
    ) -> Tensor:
        """Return rows as the units take them, a share u through each interval, or at random."""
        if self.codes is None:
            return x
        if u is None:
            u = torch.rand_like(x, dtype=torch.float64) if self.codes.intervals else 0.5
        return self.codes.spread(x, u, share)[0]

    def internal(
        self, x: Tensor, dtype: torch.dtype, u: Tensor | None = None, *, gaps: bool | None = None
    ) -> Cells:
        """Return rows as points if they are points or u picks some, and otherwise as boxes."""
        if u is None and self.is_region(x, gaps):
            return self.region(x)
        return self.units.to_internal(self.coded(x, u), dtype)

    def region(self, x: Tensor) -> Region:
        """Return rows as boxes in warped coordinates, which only whitening makes internal."""
        planes = (x, x, x) if self.codes is None else self.codes.bounds(x)
        lower, middle, upper = (self.units.warped(plane) for plane in planes)
        middle = middle.masked_fill(x.isnan(), math.nan)
        # A constant cell is the point 0, though its ends were infinite.
        lower, upper = (end.nan_to_num(0, math.inf, -math.inf) for end in (lower, upper))
        return Region.between(lower, middle, upper)

    def to_data(self, internal: Tensor, *, draws: bool = True) -> Tensor:
        """Map to the data's units. Draws come back exactly on their grid."""
        x = self.units.to_data(internal)
        if self.codes is not None:
            x = self.codes.values(x, rounded=draws)
        x = x.to(self.units.dtype(internal))
        return x.round() if draws and self.likelihood.levels else x

    def log_jacobian(self, x: Tensor, u: Tensor | float | None = None) -> Tensor | float:
        """Return what a row's log density gains from internal coordinates to the data's units.

        With u, it is for the point that `coded` makes, and turns a density there into a bound on
        the intervals' mass. Without, only the cells that are points count.
        """
        units = self.units
        if self.codes is None:
            return units.log_jacobian_at(x, ~x.isnan() if has_gaps(x) else None)
        if u is None:
            code, slopes, points = self.codes.log_slopes(x)
            slopes = torch.where(points, slopes, 0)
        else:
            (code, slopes), points = self.codes.spread(x, u), None
        return units.log_jacobian_at(code, points) + sum_cells(slopes, 1, units.free)

    def to_data_density(self, log_prob: Tensor, x: Tensor, u: Tensor | None = None) -> Tensor:
        """Turn the internal log density of rows x, or a bound on it, into the data's units."""
        return self.possible((log_prob + self.log_jacobian(x, u)).to(log_prob.dtype), x)

    def possible(self, log_prob: Tensor, x: Tensor) -> Tensor:
        """Give -inf to a row that breaks a constant column, which the model can never draw."""
        if self.units.free is None:
            return log_prob
        broken = sum_cells(self.off_constants(x), len(self.shape)) > 0
        return log_prob.masked_fill(broken, -math.inf)

    def off_constants(self, x: Tensor) -> Tensor:
        """Mark the cells of x that should hold a constant and do not, by more than rounding."""
        units, coded = self.units, self.coded(x, 0.5).double()
        same = ((coded - units.shift).abs() <= 1e-13 * units.shift.abs()) | (
            coded == units.shift.float()
        )
        if units.dtype(x) == torch.float32:  # The constant may itself have been rounded.
            same = same | (coded.float() == units.shift.float())
        return (units.scale == 0) & ~same & ~x.isnan()
