"""Numbers, dates and labels, from the values of a pandas column."""

import re
import unicodedata
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{4}-\d\d|"
    r"(\w+,? )?(\d{1,2}[ .-]*[a-z]{3,9}|[a-z]{3,9}\.? \d{1,2})[ .,-]+\d{2,4}( .*)?",
    re.IGNORECASE,
)
_SHORT_YEARS = [f"%{a}{mark}%{b}{mark}%y" for a, b in ("dm", "md", "db") for mark in "/.- "]


def key(label: Any) -> str:
    """Return what all spellings of a label, or of a column's name, have in common."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold()


def numbers(values: pd.Series) -> pd.Series:
    """Return a column as numbers, or raise ValueError naming its first value that is none."""
    if values.dtype.kind in "biuf":
        return values
    found = pd.to_numeric(values.astype(object), errors="coerce")
    if (bad := (found.isna() & values.notna()).to_numpy()).any():
        raise ValueError(
            f"The column {values.name!r} holds {values[bad].iloc[0]!r} in row {bad.argmax()} "
            "(counting from 0), which is not a number. Correct it or leave the cell empty, or give "
            "the column the type categorical."
        )
    return found


def looks_like_dates(text: pd.Series) -> bool:
    some = [str(value).strip() for value in text.iloc[:200]]
    shaped = [value for value in some if _DATE.fullmatch(value)]
    return len(shaped) > 0.8 * len(some) and bool(_spellings(pd.Series(shaped[:20])))


def spelling(values: pd.Series, likely: str | None = None) -> str:
    """Return the one format in which all of a column's text reads as dates."""
    text = pd.Series(values.dropna().unique()).astype(str).str.strip()
    formats = [likely, *_spellings(text)] if likely else _spellings(text)
    read = {form: pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in formats}
    whole = [form for form in read if read[form].notna().all()]
    if not whole:
        best = max(read.values(), key=lambda dates: dates.count(), default=None)
        odd = (text if best is None else text[best.isna()]).iloc[0]
        raise ValueError(
            f"The column {values.name!r} holds {odd!r}, which is no date, or is not written as the "
            "others are. Write them all as 2024-12-31."
        )
    first, *others = whole
    if first != likely and (rivals := [f for f in others if not read[f].equals(read[first])]):
        raise ValueError(
            f"In the column {values.name!r}, {text[read[first] != read[rivals[0]]].iloc[0]!r} may "
            f"have its day or its month first. Give it the type date:{first} or date:{rivals[0]}."
        )
    return first


def dates(values: pd.Series, likely: str | None, zone: str | None) -> pd.Series:
    """Return a column as times with no zone: in UTC, if they had one."""
    if values.isna().all():
        return pd.Series(pd.NaT, values.index, "M8[s]")
    if pd.api.types.infer_dtype(values) not in ("datetime64", "datetime", "date"):
        form = spelling(values, likely)
        values = pd.to_datetime(values.astype("string").str.strip(), format=form, utc="%z" in form)
    values = pd.to_datetime(values)
    if values.dt.tz is None and zone:
        values = values.dt.tz_localize(zone)
    return values if values.dt.tz is None else values.dt.tz_convert(None)


def count_units(times: pd.Series, unit: str) -> np.ndarray:
    """Return the months, days or seconds since 1970, with NaN for missing times."""
    counts = times.to_numpy().astype(f"M8[{unit}]").astype(np.int64)
    return np.where(times.isna(), np.nan, counts)


def _spellings(text: pd.Series) -> list[str]:
    some = text.iloc[:: max(1, len(text) // 20)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a guess went against dayfirst.
        found = [guess_datetime_format(v, first) for first in (False, True) for v in some]
    formats = [form for form in found if form and not re.match("%Y.%d", form)]
    if formats and all(form.startswith("%Y-%m-%d") and "%z" not in form for form in formats):
        return ["ISO8601"]  # Which lets midnight go without its time.
    fitting = (f for f in _SHORT_YEARS if pd.to_datetime(some, format=f, errors="coerce").count())
    return list(dict.fromkeys(formats or fitting))
