"""pandas' dtypes and values as JSON holds them, and back. Reading them runs no code.

Arrow and Sparse are storage: a column is unwrapped to an ordinary one before anything reads it, and
wrapped again when it is written.
"""

import ast
import datetime as dt
import json
import re
from collections.abc import Callable, Iterable
from decimal import Context, Decimal
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
lazy from dateutil.tz import tzoffset  # type: ignore[import-untyped]

# How a value that JSON lacks is read from its text, by the name of its type.
READERS: dict[str, Callable[[str], Any]] = {
    "Decimal": Decimal,
    "date": dt.date.fromisoformat,
    "time": dt.time.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
    "Timestamp": pd.Timestamp,
    "Timedelta": pd.Timedelta,
    "Period": pd.Period,
    "tuple": ast.literal_eval,
    "bytes": ast.literal_eval,
}
_NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(f"{sign}{bits}".lower()): pd.api.types.pandas_dtype(f"{sign}{bits}")
    for sign in ("Int", "UInt")
    for bits in (8, 16, 32, 64)
}


def plain(value: Any) -> Any:
    """Return a number or a string as it is, and anything else as its text."""
    if isinstance(value, pd.Timestamp) and (value.utcoffset() or dt.timedelta()).seconds % 60:
        value = value.tz_convert("UTC")  # pandas cannot read the offset of a local mean time.
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    return value if isinstance(value, str | int | float) else str(value)


def reader_of(values: Iterable[Any]) -> str | None:
    """Return which of the `READERS` undoes `plain` for these values, if they need one."""
    return next((type(v).__name__ for v in values if type(v).__name__ in READERS), None)


def from_plain(values: Iterable[Any], dtype: Any, reader: str | None) -> pd.Series:
    """Undo `plain`."""
    if isinstance(dtype, pd.IntervalDtype):
        ends = zip(*(text[1:-1].split(", ") for text in values), strict=True)
        left, right = (from_plain(end, dtype.subtype, None) for end in ends)
        return pd.Series(pd.arrays.IntervalArray.from_arrays(left, right, dtype.closed))
    read = READERS[reader] if reader else lambda value: value
    return pd.Series([read(value) for value in values], dtype=object).astype(dtype)


def name(dtype: Any) -> str:
    """Return a name from which `parse` makes the dtype again. pandas' own may say too little."""
    if isinstance(dtype, pd.ArrowDtype):
        return f"Arrow[{pa.schema({'': dtype.pyarrow_dtype}).serialize().to_pybytes().hex()}]"
    if isinstance(dtype, pd.SparseDtype):
        return f"Sparse[{dtype.subtype}; {json.dumps(plain(dtype.fill_value))}]"
    if isinstance(dtype, pd.DatetimeTZDtype):
        return f"datetime64[{dtype.unit}, {zone_name(dtype.tz)}]"
    if str(dtype) == "string" and dtype != pd.StringDtype():
        return f"string[{dtype.storage}]"
    return str(dtype)


def parse(text: str) -> Any:
    """Return the dtype of that name."""
    kind, _, details = text.removesuffix("]").partition("[")
    if kind == "Arrow":
        return pd.ArrowDtype(pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(details))).types[0])
    if kind == "Sparse" and "; " in details:
        subtype, fill = details.split("; ", 1)
        return pd.SparseDtype(subtype, json.loads(fill))
    if kind == "datetime64" and ", " in details:
        unit, where = details.split(", ", 1)
        return pd.DatetimeTZDtype(unit, zone(where))  # type: ignore[call-overload]
    return pd.api.types.pandas_dtype(text)


def zone_name(tz: dt.tzinfo) -> str:
    """Return a zone's IANA name or its offset, which mean the same on any machine."""
    offset = tz.utcoffset(None)
    text = pa.lib.tzinfo_to_string(tz if offset is None else dt.timezone(offset))
    # pandas tells zones apart by their library too.
    library = type(tz).__module__.partition(".")[0]
    named = library == "dateutil" or (library == "zoneinfo" and offset is None)
    return f"{library}/" * named + text.rpartition("zoneinfo/")[2]


def zone(text: str) -> Any:
    """Undo `zone_name`."""
    if match := re.fullmatch(r"(dateutil/)?([+-]\d\d:\d\d)", text):
        offset: Any = dt.datetime.strptime(match[2], "%z").utcoffset()
        return tzoffset(None, offset) if match[1] else dt.timezone(offset)
    if text.startswith("zoneinfo/"):
        return ZoneInfo(text.removeprefix("zoneinfo/"))
    return pd.DatetimeTZDtype(tz=text).tz


def unwrapped(values: pd.Series) -> pd.Series:
    """Return an Arrow or Sparse column as an ordinary one with the same values."""
    if isinstance(values.dtype, pd.SparseDtype):
        series = pd.Series(np.asarray(values), dtype=object if values.dtype.kind == "O" else None)
    elif isinstance(values.dtype, pd.ArrowDtype):
        series = _from_arrow(pa.table({"": values.array})[0].combine_chunks())
    else:
        return values
    series.index, series.name = values.index, values.name
    return series


def wrapped(values: pd.Series, dtype: Any) -> pd.Series:
    """Undo `unwrapped`, for a column with no gaps."""
    if not isinstance(dtype, pd.ArrowDtype):
        return values.astype(dtype)
    kind = dtype.pyarrow_dtype
    if pa.types.is_decimal(kind):
        digits, step = Context(kind.precision), Decimal(1).scaleb(-kind.scale)
        largest = digits.multiply(10**kind.precision - 1, step)
        inside = (min(max(Decimal(v), largest.copy_negate()), largest) for v in values)
        array = pa.array([digits.quantize(v, step) for v in inside], kind)
    else:
        array = pa.array(values).cast(kind)
    return pd.Series(pd.arrays.ArrowExtensionArray(array), values.index)


def _from_arrow(array: Any) -> pd.Series:
    if not pa.types.is_dictionary(array.type):
        return array.to_pandas(types_mapper=_NULLABLE.get)
    categories = pd.Index(_from_arrow(array.dictionary).dropna().drop_duplicates())
    codes = categories.get_indexer(pd.Index(_from_arrow(array.dictionary_decode())))
    return pd.Series(pd.Categorical.from_codes(codes, categories, array.type.ordered))
