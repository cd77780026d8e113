"""Turning what users pass as data into tensors."""

import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from pandas import DataFrame, Series

lazy from probgen.data.parsing import key

type Data = "Tensor | np.ndarray | DataFrame"
PIECE_CELLS = 1 << 20


def column_names(data: Any) -> list[Any] | None:
    """Return a DataFrame's column names as JSON holds them, or None for any other data."""
    pandas = sys.modules.get("pandas")  # It is slow to import, and no frame exists without it.
    if pandas is None or not isinstance(data, pandas.DataFrame):
        return None
    names = [
        name if isinstance(name, int | float) and math.isfinite(name) else str(name)
        for name in data.columns.tolist()
    ]
    texts = list(map(str, names))  # Which is what columns are matched by.
    if min(len(set(names)), len(set(texts))) < len(names):
        twice = next(n for n in names if names.count(n) > 1 or texts.count(str(n)) > 1)
        raise ValueError(f"The column name {twice!r} is used twice. Rename or drop one.")
    return names


def as_frame(data: Any, columns: Sequence[str | int] | None) -> DataFrame | None:
    """Return a DataFrame as it is, a Series as one row or the only column, and otherwise None."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(data, pandas.DataFrame | pandas.Series):
        return None
    if isinstance(data, pandas.DataFrame):
        return data
    if not columns:
        return None
    if len(columns) > 1 or (isinstance(columns[0], str) and columns[0] in data.index):
        return data.to_frame().T.infer_objects()
    return data.to_frame(columns[0])


def select(
    frame: DataFrame,
    columns: Sequence[str | int],
    what: str,
    why: str = "the model was built with",
) -> list[Series]:
    """Return a frame's columns by name, or failing that, whatever their case and spacing."""
    # As text, since a column named 0 comes back from a file as "0".
    names = column_names(frame) or []
    exact, loose = ({form(name): i for i, name in enumerate(names)} for form in (str, key))
    claimed = {exact.get(str(name)) for name in columns}
    loose = {name: i for name, i in loose.items() if i not in claimed}
    indices = [exact.get(str(name), loose.get(key(name))) for name in columns]
    if missing := [str(name) for name, i in zip(columns, indices, strict=True) if i is None]:
        raise ValueError(
            f"{what} lacks the columns {missing}, which {why}. It has {names}. Add or rename them."
        )
    return [frame.iloc[:, i] for i in indices if i is not None]


def as_tensor(
    data: Any, what: str, columns: Sequence[str | int] | None = None, *, convert: bool = True
) -> Tensor:
    """Return data as floats that hold its values exactly, sharing its memory where possible.

    Args:
        what: The argument's name, for messages.
        columns: The columns to take from a DataFrame, by name.
        convert: False leaves integers as they are, since the data may be too large to copy.
    """
    if (frame := as_frame(data, columns)) is not None:
        data = _frame_values(frame, what, columns or column_names(frame) or [])
    if not isinstance(data, Tensor):
        data = _array_values(data, what)
    if data.is_complex():
        raise ValueError(f"{what} is complex. Pass its real and imaginary parts as columns.")
    return floats(data) if convert else data


def is_integer_array(data: Any) -> bool:
    """Whether data is a tensor or a NumPy array of integers or booleans."""
    if isinstance(data, Tensor):
        return not (data.is_floating_point() or data.is_complex())
    return isinstance(data, np.ndarray) and data.dtype.kind in "biu"


def floats(x: Tensor) -> Tensor:
    if x.dtype in (torch.float32, torch.float64):
        return x
    return x.float() if x.element_size() <= 2 else x.double()


def in_pieces(x: Tensor) -> Iterator[Tensor]:
    """Yield rows as floats, a few megabytes at a time."""
    return map(floats, x.split(max(1, PIECE_CELLS // max(1, x[:1].numel()))))


def has_gaps(x: Tensor) -> bool:
    """Whether checked rows have a missing cell. One sum is far quicker than a mask."""
    return x.is_floating_point() and bool(x.detach().sum().isnan())


def check_finite(
    x: Tensor, what: str, columns: Sequence[str | int] | None = None, *, gaps: bool = False
) -> bool:
    """Raise ValueError, naming the first such cell, if x holds an infinity, or NaN without `gaps`.

    Returns whether it holds NaN.
    """
    if not x.is_floating_point() or x.detach().sum().isfinite():
        return False
    if gaps and not any(rows.isinf().any() for rows in in_pieces(x)):
        return has_gaps(x)
    if not (bad := x.isinf() if gaps else ~x.isfinite()).any():
        return False
    row, *cell = torch.atleast_1d(bad).nonzero()[0].tolist()
    location = f"row {row}" + (f", {cell_name(cell, columns)}" if cell else "")
    remedy = "Write NaN for a missing cell" if gaps else "Drop those rows or fill the gaps"
    raise ValueError(
        f"{what} has {'' if gaps else 'NaN or '}infinite values: {int(bad.sum())} in all, the "
        f"first ({float(x[bad][0])}) at {location}, counting from 0. {remedy}."
    )


def cell_name(index: Sequence[int], columns: Sequence[str | int] | None) -> str:
    """Name one cell of a row, for messages."""
    if len(index) > 1:
        return f"cell {tuple(index)}"
    return f"column {columns[index[0]] if columns else index[0]!r}"


def _frame_values(frame: DataFrame, what: str, columns: Sequence[str | int]) -> np.ndarray:
    series = select(frame, columns, what)
    if other := [values.name for values in series if values.dtype.kind not in "biuf"]:
        raise ValueError(
            f"{what} has columns that are not numeric: {other}. Drop them or code them as numbers."
        )
    all_float32 = all(values.dtype == np.float32 for values in series)
    dtype = np.float32 if all_float32 else np.float64
    return np.column_stack([values.to_numpy(dtype, na_value=np.nan) for values in series])


def _array_values(data: Any, what: str) -> Tensor:
    if np.ma.is_masked(data):
        data = data.astype(float).filled(np.nan)
    array = np.asarray(data)
    if array.dtype.kind not in "biufc":
        got = type(data).__name__ if array.ndim == 0 else f"values of type {array.dtype}"
        raise ValueError(
            f"{what} must be numbers in a tensor, a NumPy array or a DataFrame, got {got}."
        )
    # torch takes neither reversed strides nor foreign byte order.
    order: Any = "K" if isinstance(data, np.memmap) else "C"
    array = np.asarray(array, dtype=array.dtype.newbyteorder("="), order=order)
    array = array.copy() if min(array.strides, default=0) < 0 else array  # Of a dim of length 1.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # Only read.
        return torch.from_numpy(array)
