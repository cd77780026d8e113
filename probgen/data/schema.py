"""What a user's row is: its shape, its likelihood, and the names and types of its columns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from torch import Tensor
lazy from pandas import DataFrame

from probgen.checks import check_int
from probgen.data.arrays import Data, as_frame, as_tensor, column_names, is_integer_array
from probgen.data.columns import Column
from probgen.data.supports import MAX_INTEGER
from probgen.data.table import Table
from probgen.maths.likelihoods import Likelihood

MAX_CELLS = 1 << 24
# A table's model holds dense covariance matrices, and factorises some for each row with gaps.
MAX_TABLE_COLUMNS = 1024
EVERY_CELL = "every cell"


def integer_table(data: Any, groups: Any, *, partial: bool = False) -> Table | None:
    """Return the types of an array of integers, whose values have masses, not densities.

    Rows that are too large for a table get one type, for every cell.

    Args:
        partial: Whether there are more rows than these, so that no column can be told apart.
    """
    data = np.asarray(data) if isinstance(data, list | tuple) else data
    if not is_integer_array(data) or data.ndim == 0 or 0 in data.shape:
        return None
    x = as_tensor(data, "data", convert=False).cpu().numpy()  # Floats with NaN, if it is masked.
    # A grid that is too fine for float64 is as good as none.
    if max(-float(np.nanmin(x)), float(np.nanmax(x))) > MAX_INTEGER:
        return None
    if not suits_table(x.shape[1:]):
        return Table.of_cells(x, [EVERY_CELL])
    x = x.reshape(len(x), -1)
    if partial or np.isnan(x).all(0).any():
        return Table.of_cells(x, range(x.shape[1]))
    return Table.of_integers(x, groups)


def suits_table(shape: Sequence[int]) -> bool:
    return len(shape) <= 1 and math.prod(shape) <= MAX_TABLE_COLUMNS


@dataclass(frozen=True)
class Schema:
    """Reads users' rows as numbers, with NaN in a missing cell, and writes results as they came.

    Attributes:
        columns: Their names, if the rows came as a DataFrame.
        table: The columns' types, or one for every cell, if the likelihood left them open.
    """

    shape: tuple[int, ...]
    likelihood: Likelihood
    columns: list[str | int] | None = None
    table: Table | None = None

    @classmethod
    def of(cls, shape: int | Sequence[int], likelihood: Likelihood) -> Self:
        """Check a shape that a user gave."""
        sizes = shape if isinstance(shape, Sequence) else [shape]
        if len(sizes) == 0 or not all(isinstance(size, Real) for size in sizes):
            raise ValueError(
                "The first argument is the shape of one row, such as (8,) or (1, 28, 28). "
                "To build a model from data, call from_data(data) on its class."
            )
        shape = tuple(check_int("Each size in shape", size) for size in sizes)
        if math.prod(shape) > MAX_CELLS:
            raise ValueError(f"Rows of shape {shape} exceed the limit of {MAX_CELLS} cells.")
        return cls(shape, likelihood)

    def typed(self, table: Table | None, columns: list[str | int] | None) -> Self:
        if table is not None and not self._takes(table, columns):
            raise ValueError(
                f"The model has rows of shape {self.shape}, but the data has {len(table.columns)} "
                f"columns to model. Build it with from_data(data).\n{table}"
            )
        return replace(self, table=table, columns=table.names if table and columns else columns)

    def inferred(self, data: Any, groups: Any, *, plain: bool, partial: bool = False) -> Self:
        """Return it with the data's column types, unless the likelihood gives all cells one.

        Args:
            plain: As in `Table.infer`.
            partial: As in `integer_table`.
        """
        if self.likelihood.units is not None:
            return self.typed(None, None)
        if (names := column_names(data)) is None:
            table = None if plain else integer_table(data, groups, partial=partial)
            return self.typed(table if table and self._takes(table, None) else None, None)
        table = Table.infer(data, plain=plain, groups=groups)
        if table.left_out and data.shape[1:] == self.shape:  # The shape says that they are wanted.
            numeric = {str(name) for name in data.select_dtypes("number")} & set(table.left_out)
            table = Table.infer(data, dict.fromkeys(numeric, "real"), plain=plain, groups=groups)
        table.report()
        return self.typed(table, names)

    def _takes(self, table: Table, columns: list[str | int] | None) -> bool:
        return (len(table.columns),) == self.shape or (not columns and table.names == [EVERY_CELL])

    @property
    def cell_types(self) -> list[Column]:
        """The type of each cell of a flattened row, or none if there is no table."""
        columns = self.table.columns if self.table else []
        return columns * (math.prod(self.shape) if len(columns) == 1 else 1)

    @property
    def is_table(self) -> bool:
        """Whether rows are real columns, few enough for a Gaussian mixture."""
        return suits_table(self.shape) and not self.likelihood.levels

    def read(
        self,
        data: Any,
        what: str = "x",
        *,
        convert: bool = True,
        new_labels: bool = False,
        whole: bool = False,
    ) -> Tensor:
        """Return data as a tensor of shape (N, *shape), in its own units. See `Table.numbers`."""
        if self.table and self.columns and (frame := as_frame(data, self.columns)) is not None:
            data = self.table.numbers(frame, what, new_labels=new_labels, whole=whole)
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

    def write(self, x: Tensor, *, draws: bool = True) -> Data:
        """Return rows as a DataFrame if the model was built from one."""
        if self.columns is None:
            return x
        if self.table is not None:
            return self.table.frame(x.cpu().numpy(), draws=draws)
        return DataFrame(x.cpu().numpy(), columns=self.columns)
