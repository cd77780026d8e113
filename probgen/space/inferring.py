"""Working out the types of a DataFrame's columns."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from probgen.checks import one_of
from probgen.space import parsing, supports
from probgen.space.columns import KINDS, Column

MOST_COLUMNS = 50_000
MOST_LABELS = 10_000
MOST_INFERRED_LABELS = 1000
_TRUTHS = ({"false", "true"}, {"no", "yes"}, {"n", "y"}, {"f", "t"}, {"0", "1"})
_ID = re.compile(r"(^|[\W_])(?i:id|uuid|guid|ssn)$|[a-z](Id|ID)$")
_PERSONAL = re.compile(
    r"(?i)name|e-?mail|phone|address|patient|customer|client|user|subject|person"
)

Types = Mapping[Any, Any] | str | None


class LeftOut(Exception):
    """A column is not to be modelled. The message says why."""


def infer(frame: pd.DataFrame, types: Types, plain: bool) -> tuple[list[Column], dict[str, str]]:
    """Return the columns to model, and why each other one is left out.

    Args:
        frame: With its names as `column_names` gives them.
        types: A type for some columns by name, or one for all that could have it.
    """
    if frame.shape[1] > MOST_COLUMNS:
        raise ValueError(f"A table may have {MOST_COLUMNS} columns. Pass wider rows as an array.")
    if isinstance(types, str):
        labelled = types in ("boolean", "categorical", "date")
        types = {name: types for name, v in frame.items() if labelled or v.dtype.kind in "biuf"}
    given = dict(types or {})
    given = {parsing.key(name): kind for name, kind in given.items()}
    if unknown := set(given) - set(map(parsing.key, frame)):
        raise ValueError(
            f"A type is given for {min(unknown)!r}, but the columns are {frame.columns.tolist()}."
        )
    columns, left_out = [], {}
    for name, values in frame.items():
        usual = "continuous" if plain and values.dtype.kind in "biuf" else None
        try:
            columns.append(_column(values, given.get(parsing.key(name), usual)))
        except LeftOut as reason:
            left_out[str(name)] = str(reason)
    if not columns:
        reasons = "; ".join(f"{name!r} is {reason}" for name, reason in left_out.items())
        raise ValueError(f"No column is left to model: {reasons}. Give one a type.")
    _order_labels(columns, frame.iloc[:: len(frame) // 20_000 + 1])
    return columns, left_out


def _column(values: pd.Series, given: Any) -> Column:
    kind, details = _stated(given, values.name)
    present = values.dropna()
    if kind == "ignore" or present.empty:
        raise LeftOut("ignored" if kind == "ignore" else "empty")
    kind = kind or _kind(present)
    column = Column(values.name, kind, str(values.dtype), gaps=len(present) < len(values))  # type: ignore[arg-type]
    if kind in ("boolean", "categorical"):
        column.labels, column.step = _labels(present, kind), 1.0
        column.ordered = getattr(values.dtype, "ordered", values.dtype.kind in "biuf")
        if column.dtype == "category":
            declared = values.cat.categories  # Unused ones too, unless they could be identifiers.
            column.categories = _plain(
                declared if len(declared) <= len(column.labels) + 10 else column.labels
            )
    elif kind == "date":
        _describe_dates(column, present, details or None)
    else:
        x = parsing.numbers(values).dropna()
        if not np.isfinite(x).all():
            raise ValueError(f"The column {values.name!r} holds an infinity. Make it missing.")
        column.dtype = str(x.dtype)
        supports.describe(column, x.to_numpy(np.float64), details)
    if column.gaps and not column.labels:
        column.usual = float(column.numbers(present).mean())
    return column


def _stated(given: Any, name: Any) -> tuple[str | None, Any]:
    """Split "bounded:0:10", (0, 10) or "date:%d/%m/%Y" into a kind and its details."""
    if given is None:
        return None, None
    text = given if isinstance(given, str) else ":".join(["bounded", *map(str, np.ravel(given))])
    kind, _, details = text.partition(":")
    one_of(f"The type of {name!r}", kind, (*KINDS, "continuous", "ignore"))
    if kind != "bounded":
        return ("real", kind) if kind == "continuous" else (kind, details)
    try:
        low, high = map(float, details.split(":"))
        if -np.inf < low < high < np.inf:
            return kind, (low, high)
    except ValueError:
        pass
    raise ValueError(f'The type of {name!r} needs two rising bounds, as in "bounded:0:100".')


def _kind(values: pd.Series) -> str:
    held, distinct = pd.api.types.infer_dtype(values), pd.Series(values.astype(object).unique())
    if held in ("datetime64", "datetime", "date"):
        return "date"
    if held in ("timedelta64", "timedelta", "time", "period", "interval", "complex", "bytes"):
        raise ValueError(
            f"The column {values.name!r} holds values of type {held}, which cannot be modelled. "
            "Turn them into numbers or dates, or give the column the type ignore."
        )
    if len(distinct) <= 2 and (held == "boolean" or set(map(parsing.key, distinct)) in _TRUTHS):
        return "boolean"
    if values.dtype.kind in "iuf":
        return _numeric_kind(values, len(distinct))
    if held != "categorical":
        if parsing.looks_like_dates(values):
            return "date"
        numeric = pd.to_numeric(distinct.iloc[:1000], errors="coerce").notna()
        padded = distinct.iloc[:1000].astype(str).str.match(r"0\d").any()  # As postcodes are.
        if numeric.mean() > 0.6 and not padded and (held != "string" or len(distinct) > 10):
            return _numeric_kind(parsing.numbers(values), len(distinct))
    _check_categories(values, distinct.astype(str), declared=held == "categorical")
    return "categorical"


def _numeric_kind(values: pd.Series, distinct: int) -> str:
    x, n = values.to_numpy(np.float64), len(values)
    if (x == x.round()).all() and n >= 10:
        name = str(values.name)
        named = distinct > 20 and (_ID.search(name) or (_PERSONAL.search(name) and x.min() > 1e6))
        if named or (values.dtype.kind in "iu" and distinct == n == np.ptp(x) + 1):
            raise LeftOut("an identifier")
    return supports.kind(x)


def _check_categories(values: pd.Series, labels: pd.Series, declared: bool) -> None:
    """Leave out text that is not a choice among labels, which the model would have to store."""
    n, distinct, name = len(values), len(labels), str(values.name)
    wordy = labels.str.count(r"\S+").mean() >= 5
    varied = distinct > 10 or values.value_counts().eq(1).any()
    many = distinct > (12 if _ID.search(name) or _PERSONAL.search(name) else max(20, n / 4))
    unique = n >= 4 and distinct >= 0.8 * n
    mail = labels.str.fullmatch(r"\S+@\S+\.\w+").any()
    if unique or (not declared and (many or mail or (wordy and varied))):
        raise LeftOut("free text" if wordy else "an identifier")
    if distinct > MOST_INFERRED_LABELS and not declared:
        raise LeftOut(f"text with over {MOST_INFERRED_LABELS} different values")


def _labels(values: pd.Series, kind: str) -> list[Any]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        found = values.cat.remove_unused_categories().cat.categories.tolist()
    else:
        found = values.drop_duplicates().tolist()
        found = sorted(found, key=None if values.dtype.kind in "biuf" else parsing.key)
    found = _plain(found)
    if len(found) > (most := 2 if kind == "boolean" else MOST_LABELS):
        raise ValueError(
            f"The column {values.name!r} has {len(found)} different values, and a {kind} one may "
            f"have {most}. Merge some, or give it another type."
        )
    return found


def _plain(labels: Any) -> list[Any]:
    """Return labels as JSON can hold them."""
    return [label if isinstance(label, str | int | float) else str(label) for label in labels]


def _describe_dates(column: Column, values: pd.Series, spelling: str | None) -> None:
    if pd.api.types.infer_dtype(values) not in ("datetime64", "datetime", "date"):
        column.spelling = parsing.spelling(values, spelling)
        column.dtype = "object" if values.dtype.kind in "iuf" else column.dtype
    zone = getattr(values.dtype, "tz", None)
    column.zone = str(zone) if zone else "UTC" if "%z" in (column.spelling or "") else None
    times = parsing.dates(values, column.spelling, None).to_numpy()
    following = times + np.timedelta64(1, "D")
    column.month_end = bool((following.astype("M8[M]") == following).all())
    units = (unit for unit in ("M", "D", "s") if (times.astype(f"M8[{unit}]") == times).all())
    column.unit = "M" if column.month_end else next(units, "ms")
    counts = parsing.count_units(pd.Series(times), column.unit)
    column.step = supports.common_divisor(counts - counts[0])
    column.origin = float(counts[0] % column.step)


def _order_labels(columns: list[Column], frame: pd.DataFrame) -> None:
    """Put unordered labels in the order that the other columns best predict.

    A label is an interval on a line, so neighbours should go with similar rows. This is Fisher's
    first discriminant, on the ranks of the other columns.
    """
    loose = [c for c in columns if len(c.labels) > 2 and not c.ordered]
    known = [c for c in columns if len(c.labels) <= 2 or c.ordered][:256]
    if not loose or not known:
        return
    ranks = pd.DataFrame({i: c.numbers(frame[c.name]) for i, c in enumerate(known)}).rank(pct=True)
    axes, sizes, _ = np.linalg.svd((ranks - ranks.mean()).fillna(0), full_matrices=False)
    white = pd.DataFrame(axes * (sizes > 1e-8))
    for column in loose:
        groups = white.groupby(column.numbers(frame[column.name]))
        means = groups.mean()
        direction = np.linalg.svd(means.mul(groups.size() ** 0.5, axis=0), False)[2][0]
        scores = (means @ direction).reindex(np.arange(len(column.labels)), fill_value=0)
        scores = scores * (-1 if scores.iloc[0] > scores.iloc[-1] else 1)
        column.labels = [
            column.labels[i] for i in np.argsort(scores.to_numpy().round(9), kind="stable")
        ]
