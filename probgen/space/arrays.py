"""Turning what users pass as data into tensors."""

import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from pandas import DataFrame

Data: TypeAlias = "Tensor | np.ndarray | DataFrame"


def column_names(data: Any) -> list[str | int] | None:
    """Return a DataFrame's column names, or None for any other data."""
    pandas = sys.modules.get("pandas")  # It is slow to import, and no frame exists without it.
    if pandas is None or not isinstance(data, pandas.DataFrame):
        return None
    names = [name if isinstance(name, int) else str(name) for name in data.columns.tolist()]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"The column name {twice!r} is used twice. Rename or drop one.")
    return names


def as_tensor(data: Any, what: str, columns: Sequence[str | int] | None = None) -> Tensor:
    """Return data as floats that hold its values exactly, sharing its memory where possible.

    Args:
        what: The argument's name, for messages.
        columns: The columns to take from a DataFrame, by name.
    """
    if columns and _is_named_row(data, columns):
        data = data.to_frame().T.infer_objects()
    if (names := column_names(data)) is not None:
        # As text, since a column named 0 comes back from a file as "0".
        frame = data.set_axis([str(name) for name in names], axis=1)
        data = _frame_values(frame, what, [str(name) for name in columns or names])
    if not isinstance(data, Tensor):
        data = _array_values(data, what)
    if data.is_complex():
        raise ValueError(f"{what} is complex. Pass its real and imaginary parts as columns.")
    if data.dtype in (torch.float32, torch.float64):
        return data
    return data.float() if data.element_size() <= 2 else data.double()


def check_finite(x: Tensor, what: str, columns: Sequence[str | int] | None = None) -> None:
    """Raise ValueError, naming the first such cell, if x holds NaN or an infinity."""
    # One sum is far quicker than a mask, and is finite for all but huge or bad values.
    if x.detach().sum().isfinite() or not (bad := ~x.isfinite()).any():
        return
    row, *cell = torch.atleast_1d(bad).nonzero()[0].tolist()
    place = f"row {row}" + (f", {cell_name(cell, columns)}" if cell else "")
    raise ValueError(
        f"{what} has NaN or infinite values: {int(bad.sum())} in all, the first "
        f"({float(x[bad][0])}) at {place}, counting from 0. Drop those rows or fill the gaps."
    )


def cell_name(index: Sequence[int], columns: Sequence[str | int] | None) -> str:
    """Name one cell of a row, for messages."""
    if len(index) > 1:
        return f"cell {tuple(index)}"
    return f"column {columns[index[0]] if columns else index[0]!r}"


def _is_named_row(data: Any, columns: Sequence[str | int]) -> bool:
    """Whether data is a Series that holds one row, rather than the only column."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(data, pandas.Series):
        return False
    return len(columns) > 1 or (isinstance(columns[0], str) and columns[0] in data.index)


def _frame_values(frame: "DataFrame", what: str, columns: list[str]) -> np.ndarray:
    if missing := [name for name in columns if name not in frame.columns]:
        raise ValueError(
            f"{what} lacks the columns {missing}, which the model was built with. It has "
            f"{frame.columns.tolist()}. Add or rename them."
        )
    frame = frame[columns]
    if other := [name for name, kind in frame.dtypes.items() if kind.kind not in "biuf"]:
        raise ValueError(
            f"{what} has columns that are not numeric: {other}. Drop them or code them as numbers."
        )
    single = all(kind == np.float32 for kind in frame.dtypes)
    return frame.to_numpy(np.float32 if single else np.float64, na_value=np.nan)


def _array_values(data: Any, what: str) -> Tensor:
    if np.ma.is_masked(data):
        data = data.astype(float).filled(np.nan)
    array = np.asarray(data)
    if array.dtype.kind not in "biufc":
        found = type(data).__name__ if array.ndim == 0 else f"values of type {array.dtype}"
        raise ValueError(
            f"{what} must be numbers in a tensor, a NumPy array or a DataFrame, got {found}."
        )
    # torch takes neither reversed strides nor foreign byte order.
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    array = array.copy() if min(array.strides, default=0) < 0 else array  # Of a dim of length 1.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Only read.
        return torch.from_numpy(array)
