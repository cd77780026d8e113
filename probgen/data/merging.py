"""Putting drawn values into the gaps of a user's column, written as the rest of it is."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from probgen.data import dtypes, parsing
from probgen.data.columns import Column


def merged(values: pd.Series, drawn: pd.Series, column: Column | None) -> pd.Series:
    """Return the column with its gaps filled, in its own dtype if that can hold the draws."""
    given = dtypes.unwrapped(values)
    gaps = given.isna().to_numpy()
    if gaps.all():
        return drawn.set_axis(values.index)
    if not gaps.any():
        return values
    drawn = dtypes.unwrapped(drawn)[gaps]
    if column is not None and column.unit:
        drawn = _as_written(parsing.times(drawn, "ISO8601"), given, column)
    if isinstance(given.dtype, pd.CategoricalDtype):
        known, labels = given.cat.categories, pd.Index(drawn.to_numpy(object)).infer_objects()
        indices = pd.Index(known, dtype=object).get_indexer(labels.astype(object))
        given = given.cat.add_categories(labels[indices < 0].unique()) if -1 in indices else given
        values = given if isinstance(values.dtype, pd.CategoricalDtype) else values
    if (fitted := _cast(drawn, given.dtype, values.dtype)) is None:
        both = pd.concat([given.astype(object), drawn.astype(object)])
    else:
        both = pd.concat([values, fitted])
    indices = np.where(gaps, len(gaps) + gaps.cumsum() - 1, np.arange(len(gaps)))
    result = both.iloc[indices].set_axis(values.index)
    if fitted is None and (narrow := result.infer_objects()).tolist() == result.tolist():
        return narrow
    return result


def _cast(drawn: pd.Series, dtype: Any, storage: Any) -> pd.Series | None:
    """Return draws in a dtype and its storage, unless that would change more than a precision."""
    with suppress(TypeError, ValueError, NotImplementedError), np.errstate(all="ignore"):
        if isinstance(dtype, pd.CategoricalDtype):
            codes = dtype.categories.astype(object).get_indexer(pd.Index(drawn, dtype=object))
            cast = pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
        else:
            cast = drawn.astype(dtype)
        rounded = dtype.kind == drawn.dtype.kind and dtype.kind in "fM"
        if rounded or isinstance(dtype, pd.StringDtype) or cast.tolist() == drawn.tolist():
            return dtypes.wrapped(cast, storage)
    return None


def _as_iso(times: pd.Series, given: pd.Series) -> pd.Series:
    text = times.astype(str)
    if given.str.len().max() == len("2024-12-31 23:59"):
        text = text.str.replace(r"(:\d\d):00$", r"\1", regex=True)
    if given.str.endswith("Z").any():
        text = text.str.replace("+00:00", "Z")
    return text.str.replace(" ", "T") if given.str.contains("T").any() else text


def _as_written(times: pd.Series, values: pd.Series, column: Column) -> pd.Series:
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(values.cat.categories)
    if not parsing.holds_dates(values):
        form = parsing.spelling(values, column.spelling)
        if form == "ISO8601":
            return _as_iso(times, values.dropna().astype(str).str.strip())
        zoned = times.dt.tz is None and "%z" in form.lower()
        text = (times.dt.tz_localize("UTC") if zoned else times).dt.strftime(form)
        return text.astype(int) if values.dtype.kind in "iuf" else text
    if parsing.holds_days(values):
        return times.dt.date
    zone = parsing.times(values.dropna(), None).dt.tz
    if times.dt.tz is None:  # The model reads times with a zone in UTC.
        return times.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else times
    return times.dt.tz_convert(zone) if zone else times.dt.tz_localize(None)
