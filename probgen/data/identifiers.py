"""Recognising columns that are not to be modelled: identifiers and free text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from probgen.data import parsing

IDENTIFIER = "an identifier"
MAX_INFERRED_LABELS = 1000
MIN_VALUES, MOST = 8, 0.9  # A column is judged by its values if it has so many, and most agree.
MIN_GROUPS = 10  # To hold some out.
_PARTICLE = r"(?:v[ao]n|de[nrl]?|d[aiou]|dos|l[ae]|bin|ibn|al|el)"
_WORD = r"[^\W\d_]+(?:['\N{RIGHT SINGLE QUOTATION MARK}.-][^\W\d_]+)*\.?"
_FULL_NAME = re.compile(rf"{_WORD}(?:(?:, ?| ){_WORD}){{1,5}}")
# Long numbers that name no one: round ones, intervals, fractions, times, dates and seasons.
_MEASURES = r"000\b|999\b|^[(\[].*, |^-?\d+\.\d+$|\d:\d|^\d{4}-\d\d-\d\d|^(?:19|20)\d\d\D"
_MAIL = r"\S+@\S+\.\w+"
_ID = re.compile(r"(^|[\W_])(?i:id|uuid|guid|ssn)$|[a-z](Id|ID)$")
_NUMBER = "(id|no|nr|num|number|code|key|ref|account)"
# Whole words, or their ends as in "surname": not "tournament", "personal" or "customer_income".
_PERSONAL = re.compile(
    rf"(?i:(name|e-?mail|phone|address)(e?s)?{_NUMBER}?)(?![a-z])(?<![A-Z](?=[A-Z]))|"
    rf"(?i:(patient|customer|client|user|subject|person)s?[\W_]?{_NUMBER}?)[\W\d_]*$"
)
# Whole names that only a key has. "patients" is a count, and "account" may be a balance.
_KEY = re.compile(
    rf"(?i)mrn|iban|(patient|customer|client|user|subject|person|employee|member|participant)"
    rf"([\W_]?{_NUMBER})?|(account|acct|card)[\W_]?{_NUMBER}"
)
_ACCOUNT = re.compile(r"(?i)account|acct|card")
_LOGIN = r"[a-z]+\.[a-z]+\d*"


class LeftOut(Exception):
    """A column is not to be modelled. The message says why."""


def screen(values: pd.Series, kind: str, context: bool) -> None:
    """Raise LeftOut for such a column."""
    if kind == "categorical":
        labels = pd.Series(values.astype(object).unique()).astype(str)
        _check_categories(values, labels, declared=isinstance(values.dtype, pd.CategoricalDtype))
    elif kind not in ("boolean", "date"):
        _check_numbers(parsing.numbers(values), values.nunique(), context)


def _check_numbers(values: pd.Series, distinct: int, context: bool) -> None:
    x, n = values.to_numpy(np.float64), len(values)
    if (x == x.round()).all() and n >= 10:
        name = str(values.name)
        named = distinct > 20 and (_ID.search(name) or (_PERSONAL.search(name) and x.min() > 1e6))
        named = named or (distinct > 12 and _KEY.fullmatch(name))
        named = named or (_ACCOUNT.fullmatch(name) and _are_serial_numbers(np.unique(x)))
        run = values.dtype.kind in "iu" and distinct == n == np.ptp(x) + 1
        # A short run that starts elsewhere is more likely years or ages than a count of the rows.
        counter = run and not context and (x.min() in (0, 1) or n > 500 or _ID.search(name))
        if named or counter or (2 * distinct <= n and _are_serial_numbers(np.unique(x))):
            raise LeftOut(IDENTIFIER)


def _are_serial_numbers(x: np.ndarray) -> bool:
    """Amounts of six digits or more are round, or of several lengths, or near their neighbours."""
    if len(x) < MIN_VALUES or x.min() < 1e5 or len(f"{x.min():.0f}") < len(f"{x.max():.0f}"):
        return False
    irregular = len(np.unique(np.diff(x))) > len(x) / 2 and np.median(np.diff(x)) > 20
    return bool(irregular and np.mean(x % 10 == 0) < 0.4)


def _is_full_name(text: str) -> bool:
    words = [word for word in re.split("[ ,]+", text) if not re.fullmatch(_PARTICLE, word)]
    return bool(_FULL_NAME.fullmatch(text)) and all(word[:1].isupper() for word in words)


def _are_personal(labels: pd.Series) -> bool:
    """Whether they are full names, logins, or codes as long as account or telephone numbers."""
    some = labels.iloc[:1000].astype(object).str.strip()
    digits = some.str.count(r"\d")
    codes = (digits >= 6) & ((digits > 17) | ~some.str.contains(_MEASURES))
    codes &= digits > some.str.len() / 3
    names = some.map(_is_full_name) | some.str.fullmatch(_LOGIN)
    return len(some) >= MIN_VALUES and max(codes.mean(), names.mean()) >= MOST


def _check_categories(values: pd.Series, labels: pd.Series, declared: bool) -> None:
    """Leave out text that is not a choice among labels, which the model would have to store."""
    n, distinct, name = len(values), len(labels), str(values.name)
    wordy = labels.str.count(r"\S+").mean() >= 5
    varied = distinct > 10 or values.value_counts().eq(1).any()
    named = _ID.search(name) or _PERSONAL.search(name) or _KEY.fullmatch(name)
    many = distinct > (12 if named else max(20, n / 4))
    unique = n >= 4 and distinct >= 0.8 * n
    # Labels that each have a few rows, as the subjects of a panel do.
    many |= 1 / (values.value_counts(normalize=True) ** 2).sum() > max(30, n / 10)
    personal = labels.str.fullmatch(_MAIL).any() or _are_personal(labels)
    personal &= not getattr(values.dtype, "ordered", False)
    if unique or personal or (not declared and (many or (wordy and varied))):
        raise LeftOut("free text" if wordy and not (named or personal) else IDENTIFIER)
    if distinct > MAX_INFERRED_LABELS and not declared:
        raise LeftOut(f"text with over {MAX_INFERRED_LABELS} different values")


def keys_of_dates(frame: pd.DataFrame, kinds: Mapping[Any, str], dates: list[Any]) -> Iterator[Any]:
    """Yield the columns whose values each have a date of their own, as persons have birthdays.

    Args:
        kinds: Those of the columns that may be left out.
    """
    frame = frame.iloc[:20_000]
    for name in (
        name for name, kind in kinds.items() if dates and kind in ("categorical", "count")
    ):
        keys = frame[name].factorize()[0]
        if not MIN_VALUES <= keys.max() + 1 <= len(frame) / 2:
            continue
        for date in dates:
            pairs = pd.DataFrame({"key": keys, "date": frame[date].factorize()[0]})
            pairs = pairs[(pairs >= 0).all(axis=1)].drop_duplicates()
            distinct = len(pairs) >= MIN_VALUES and pairs.nunique().min() >= MOST * len(pairs)
            if distinct and not _runs_with(frame[name], frame[date], kinds[name]):
                yield name
                break


def _runs_with(values: pd.Series, dates: pd.Series, kind: str) -> bool:
    """Whether a column measures each date, as a price or a week's name does, and names no one."""
    distinct = values.dropna().drop_duplicates()
    if kind == "count" and np.ptp(parsing.numbers(distinct).to_numpy(float)) > 2 * len(distinct):
        return True
    return _is_timetable(_distinct_times(dates))


def _distinct_times(dates: pd.Series) -> pd.Series:
    text = dates.dropna().drop_duplicates().iloc[:2000].astype(str).to_numpy(object)
    return (
        pd.Series(pd.to_datetime(text, "coerce", format="mixed", utc=True)).dropna().sort_values()
    )


def _is_timetable(times: pd.Series) -> bool:
    """Such dates, unlike birthdays, are mostly equally far apart."""
    gaps = times.diff().dropna()
    return bool(((gaps / gaps.median() - 1).abs() < 0.15).mean() > 0.6)


def _are_birthdays(dates: pd.Series) -> bool:
    """Whether dates repeat, though they lie scattered over too many years to do so by chance."""
    distinct = dates.nunique()
    if not MIN_GROUPS <= distinct <= dates.count() / 2:
        return False
    times = _distinct_times(dates)
    days = (times.max() - times.min()).days if len(times) else 0
    return (
        days > max(10 * 365, 4 * distinct)
        and times.dt.day.nunique() > 7
        and not _is_timetable(times)
    )


def choose_groups(frame: pd.DataFrame, left_out: Mapping[str, str], dates: list[Any]) -> Any:
    """Return the name of the column that best tells persons apart, if one repeats, or None.

    That is an identifier, or failing that, one of the columns of dates.
    """
    ranks = {}
    for name, values in frame.items():
        identifies = left_out.get(str(name)) == IDENTIFIER
        if identifies or (name in dates and _are_birthdays(values)):
            counts = values.value_counts().loc[lambda counts: counts > 0]
            if len(counts) >= MIN_GROUPS and 1 < counts.max() <= len(frame) / 2:
                # Names may repeat by chance, so one that clearly repeats comes first.
                ranks[name] = (len(counts) <= MOST * counts.sum(), identifies, len(counts))
    return max(ranks, key=ranks.__getitem__, default=None)
