"""Telling a column's kind from its values: dates, truth values, numbers or labels."""

import numpy as np
import pandas as pd

from probgen.data import parsing, supports
from probgen.data.numerals import Numerals

_BOOLEAN_LABELS = ({"false", "true"}, {"no", "yes"}, {"n", "y"}, {"f", "t"}, {"0", "1"})


def infer_kind(values: pd.Series) -> str:
    """Return the kind of a column that has no gaps."""
    value_type, distinct = (
        pd.api.types.infer_dtype(values),
        pd.Series(values.astype(object).unique()),
    )
    if parsing.holds_dates(values):
        return "date"
    if value_type in ("timedelta64", "timedelta", "time", "period", "interval", "complex", "bytes"):
        raise ValueError(
            f"The column {values.name!r} holds values of type {value_type}, which cannot be "
            "modelled. Turn them into numbers or dates, or give the column the type ignore."
        )
    if len(distinct) <= 2 and (
        value_type == "boolean" or set(map(parsing.key, distinct)) in _BOOLEAN_LABELS
    ):
        return "boolean"
    if values.dtype.kind in "iuf":
        if parsing.are_compact_dates(values):
            return "date"
        return supports.kind(values.to_numpy(np.float64))
    if value_type != "categorical":
        if parsing.looks_like_dates(values):
            return "date"
        numeric = Numerals(distinct.astype(str).str.strip()).are_numbers
        typed = value_type in ("integer", "floating", "decimal", "mixed-integer-float")
        if typed or (numeric and (value_type != "string" or len(distinct) > 10)):
            return supports.kind(parsing.numbers(values).to_numpy(np.float64))
    return "categorical"
