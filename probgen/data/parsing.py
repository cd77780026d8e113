"""Numbers, dates and labels, from the values of a pandas column."""

import re
import unicodedata
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from probgen.data.numerals import BadCell, Numerals

_DATE = re.compile(
    r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].*)?|\d{4}-\d\d|"
    r"(\w+,? )?(\d{1,2}[ .-]*[a-z]{3,9}|[a-z]{3,9}\.? \d{1,2})[ .,-]+\d{2,4}( .*)?",
    re.IGNORECASE,
)
_OFFSET = r":\d\d(?:\.\d+)? ?(?:Z|[+-]\d\d(?::?\d\d)?)$"
_CLOCK = re.compile(r"[ T]\d{1,2}:\d\d.*")
_CLOCKS = [
    f" {clock}{zone}"
    for clock in ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p", "%I:%M%p")
    for zone in ("", " %Z")
]
_SHORT_YEARS = [f"%{a}{mark}%{b}{mark}%y" for a, b in ("dm", "md", "db") for mark in "/.- "]


class BadDate(ValueError):
    """Text that is no date, or could be either of two. A file's reader can tell its line."""

    def __init__(self, column: Any, text: str, message: str) -> None:
        super().__init__(message)
        self.column, self.text = column, text

    def __reduce__(self) -> tuple[Any, ...]:
        return BadDate, (self.column, self.text, str(self))


def key(label: Any) -> str:
    """Return what all spellings of a label, or of a column's name, have in common."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return " ".join(unicodedata.normalize("NFKC", str(label)).split()).casefold()


def numbers(values: pd.Series) -> pd.Series:
    """Return a column as numbers, or raise ValueError naming its first value that is none."""
    if values.dtype.kind in "biuf":
        return values
    objects = values.astype(object)
    worded = np.array([isinstance(value, str) for value in objects], bool)
    if worded.any():
        text = objects.where(worded).astype("str").str.strip()
        read = Numerals(text).read()
        if read.abs().max() < 2**53 and text.dropna().str.fullmatch(r"[-+]?\d+").all():
            read = read.astype("Int64")
        objects = objects.mask(worded, read.to_numpy(object))
    parsed = pd.to_numeric(objects, errors="coerce")
    if parsed.hasnans and parsed.abs().max() >= 2**53:  # A gap must not round large integers.
        parsed = pd.to_numeric(objects, errors="coerce", dtype_backend="numpy_nullable")
    if (bad := (parsed.isna() & values.notna()).to_numpy()).any():
        raise BadCell(values, bad, "which is not a number")
    return parsed


def holds_dates(values: pd.Series) -> bool:
    """Whether values are dates as such, and not as text."""
    return pd.api.types.infer_dtype(values) in ("datetime64", "datetime", "date")


def holds_days(values: pd.Series) -> bool:
    """Whether dates are all `datetime.date` objects, which have no time of day."""
    return values.dtype == object and not any(hasattr(value, "hour") for value in values.dropna())


def looks_like_dates(text: pd.Series) -> bool:
    sample = [str(value).strip() for value in text.iloc[:200]]
    shaped = [value for value in sample if _DATE.fullmatch(value)]
    return len(shaped) > 0.8 * len(sample) and bool(_guess_formats(pd.Series(shaped[:20])))


def are_compact_dates(values: pd.Series) -> bool:
    """Whether numbers, none missing, are all dates written as 20241231."""
    if values.min() < 19000101 or values.max() > 21001231 or values.nunique() < 3:
        return False
    text = _date_text(values.drop_duplicates())
    return bool(pd.to_datetime(text, format="%Y%m%d", errors="coerce").notna().all())


def spelling(values: pd.Series, likely: str | None = None) -> str:
    """Return the one format in which all of a column's text reads as dates."""
    text = _date_text(pd.Series(values.dropna().unique()))
    formats = [likely, *_guess_formats(text)] if likely else _guess_formats(text)
    read = {form: pd.to_datetime(text, format=form, errors="coerce", utc=True) for form in formats}
    complete = [form for form in read if read[form].notna().all()]
    if not complete:
        best = max(read.values(), key=lambda dates: dates.count(), default=None)
        odd = (text if best is None else text[best.isna()]).iloc[0]
        raise BadDate(
            values.name,
            odd,
            f"The column {values.name!r} holds {odd!r}, which is no date, or is not written as the "
            "others are. Write them all as 2024-12-31.",
        )
    first, *others = complete
    if first != likely and (rivals := [f for f in others if not read[f].equals(read[first])]):
        odd = text[read[first] != read[rivals[0]]].iloc[0]
        raise BadDate(
            values.name,
            odd,
            f"In the column {values.name!r}, {odd!r} may "
            f"have its day or its month first. Give it the type date:{first} or date:{rivals[0]}.",
        )
    ahead = read[first].dt.year > pd.Timestamp.now().year + 1
    if first != likely and "%y" in first and ahead.any():
        odd = text[ahead].iloc[0]
        raise BadDate(
            values.name,
            odd,
            f"In the column {values.name!r}, {odd!r} may lie in either century. "
            f"Write its years with four digits, or give it the type date:{first} to read 69 to 99 "
            "as 1969 to 1999, and 00 to 68 as 2000 to 2068.",
        )
    return first


def times(values: pd.Series, likely: str | None) -> pd.Series:
    """Return dates, none missing, as datetime64: in UTC if they are text or their zones differ."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = values.astype(values.cat.categories.dtype)
    if values.dtype.kind == "M":
        return values
    form, zones = None, []
    if holds_dates(values):
        zones = [getattr(value, "tzinfo", None) for value in values]
        aware = np.array([zone is not None for zone in zones])
    else:
        form, values = spelling(values, likely), _date_text(values)
        aware = values.str.contains(_OFFSET).to_numpy(bool) | ("%z" in form.lower())
    if aware.any() and not aware.all():
        raise ValueError(
            f"The column {values.name!r} holds {values[aware].iloc[0]}, with a time zone, and "
            f"{values[~aware].iloc[0]}, with none. Give one to all of its times, or to none."
        )
    parsed = pd.to_datetime(values, format=form, utc=bool(aware.any()))
    return (
        parsed.dt.tz_convert(zones[0]) if any(zones) and len(set(map(str, zones))) == 1 else parsed
    )


def _date_text(values: pd.Series) -> pd.Series:
    text = values.astype(str).str.strip()
    return text.str.removesuffix(".0") if values.dtype.kind == "f" else text


def _guess_formats(text: pd.Series) -> list[str]:
    sample = text.iloc[:: max(1, len(text) // 20)]

    def guessed(dates: Iterable[str]) -> list[str]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a guess went against dayfirst.
            guesses = [guess_datetime_format(v, first) for first in (False, True) for v in dates]
        return [form for form in dict.fromkeys(guesses) if form and not re.match("%Y.?%d", form)]

    def fitting(formats: Iterable[str], dates: pd.Series) -> list[str]:
        return [
            f for f in formats if pd.to_datetime(dates, format=f, errors="coerce", utc=True).count()
        ]

    formats = guessed(sample)
    iso = bool(formats) and all(form.startswith("%Y-%m-%d") for form in formats)
    if iso and fitting(["ISO8601"], sample) and not any("%z" in form for form in formats):
        return ["ISO8601"]  # Which lets midnight go without its time.
    # pandas guesses no two-digit years, and few times of a twelve-hour clock.
    days = sample.str.replace(_CLOCK, "", regex=True)
    clocks = [""] if days.equals(sample) else _CLOCKS
    stems = guessed(days) or fitting(_SHORT_YEARS, days)
    formats += fitting((stem + clock for stem in stems for clock in clocks), sample)
    return list(dict.fromkeys(formats + ["ISO8601"] * iso))
