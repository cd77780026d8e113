"""Putting drawn values into the gaps of a user's column, written as the rest of it is."""

import pandas as pd

from probgen.space import parsing
from probgen.space.columns import Column


def merged(values: pd.Series, drawn: pd.Series, column: Column | None) -> pd.Series:
    gaps = values.isna().to_numpy()
    if column is not None and column.unit:
        drawn = _as_written(pd.to_datetime(drawn, format="ISO8601"), values, column)
    if isinstance(values.dtype, pd.CategoricalDtype):
        new = [label for label in drawn[gaps].unique() if label not in values.cat.categories]
        values = values.cat.add_categories(new)
        return values.mask(gaps, drawn.astype(object).where(gaps).astype(values.dtype))
    numeric = values.dtype.kind in "iuf" and drawn.dtype.kind in "iuf"
    if numeric and (values.dtype.kind == "f" or (drawn % 1 == 0).all()):
        drawn = drawn.astype(values.dtype)
    if drawn.dtype == values.dtype:
        return values.mask(gaps, drawn)
    return values.astype(object).mask(gaps, drawn.astype(object)).infer_objects()


def _as_written(times: pd.Series, values: pd.Series, column: Column) -> pd.Series:
    held = pd.api.types.infer_dtype(values)
    if held in ("datetime64", "datetime", "date"):
        return times.dt.date if held == "date" else times
    form = parsing.spelling(values, column.spelling)
    return times.astype(str) if form == "ISO8601" else times.dt.strftime(form)
