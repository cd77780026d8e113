"""Working out the types of a DataFrame's columns."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from probgen.checks import one_of
from probgen.data import dtypes, identifiers, parsing, supports
from probgen.data.arrays import column_names
from probgen.data.columns import KINDS, Column
from probgen.data.describing import describe
from probgen.data.design import read_groups
from probgen.data.identifiers import LeftOut
from probgen.data.kinds import infer_kind
from probgen.data.persons import Persons

MAX_COLUMNS = 50_000
# What pandas, Arrow and Python raise for a value or a dtype that they cannot convert.
_UNCONVERTIBLE = (ArithmeticError, NotImplementedError, SyntaxError, TypeError, ValueError)

Types = Mapping[Any, Any] | str | None


class _Kind(NamedTuple):
    name: str
    details: Any
    inferred: bool


def infer(
    frame: pd.DataFrame, types: Types, *, plain: bool, context: bool, groups: Any
) -> tuple[list[Column], dict[str, str], str | None]:
    """Return the columns to model, why each other one is left out, and any that gives the groups.

    Args:
        types: A type for some columns by name, or one for all that could have it.
    """
    if frame.shape[1] > MAX_COLUMNS:
        raise ValueError(f"A table may have {MAX_COLUMNS} columns. Pass wider rows as an array.")
    originals = frame.columns.tolist()
    frame = frame.set_axis(pd.Index(column_names(frame) or [], dtype=object), axis=1)
    if isinstance(types, str):
        labelled = types in ("boolean", "categorical", "date")
        types = {name: types for name, v in frame.items() if labelled or v.dtype.kind in "biuf"}
    names = dict(zip(originals, frame.columns, strict=True))
    given = _by_column({names.get(n, n): kind for n, kind in (types or {}).items()}, list(frame))
    kinds, left_out = dict[Any, _Kind](), dict[str, str]()
    for name, values in frame.items():
        default = "continuous" if plain and values.dtype.kind in "biuf" else None
        with _naming(values, left_out):
            kinds[name] = _kind(values, given.get(str(name), default), context)
    guessed = {name: kind.name for name, kind in kinds.items() if kind.inferred}
    dates = [name for name, kind in kinds.items() if kind.name == "date"]
    for name in identifiers.keys_of_dates(frame, guessed, dates):
        left_out[str(name)] = identifiers.IDENTIFIER
        del kinds[name]

    group = identifiers.choose_groups(frame, left_out, dates) if groups is None else None
    groups = groups if group is None else frame[group]
    groups = None if groups is None else read_groups(groups, frame, len(frame))
    # Rows that are given the same context are no copies for that.
    columns, persons = [], Persons.of(frame[[] if context else list(kinds)], groups)
    for original, (name, values) in zip(originals, frame.items(), strict=True):
        if name in kinds:
            kind, details, inferred = kinds[name]
            with _naming(values, left_out):
                column = describe(
                    values, kind, details, persons, inferred=inferred, context=context
                )
                columns.append(replace(column, name_reader=_name_reader(original)))
    if not columns:
        reasons = "; ".join(f"{name!r} is {reason}" for name, reason in left_out.items())
        raise ValueError(f"No column is left to model: {reasons}. Give one a type.")
    _order_labels(columns, frame.iloc[:: len(frame) // 20_000 + 1])
    return columns, left_out, None if group is None else str(group)


@contextmanager
def _naming(values: pd.Series, left_out: dict[str, str]) -> Iterator[None]:
    """Note a column that is left out, and refuse by name one that cannot be converted."""
    try:
        yield
    except LeftOut as reason:
        left_out[str(values.name)] = str(reason)
    except _UNCONVERTIBLE as error:
        if repr(values.name) in str(error):
            raise
        raise ValueError(
            f"The column {values.name!r}, of dtype {values.dtype}, cannot be modelled ({error}). "
            "Turn it into numbers, text or dates, or give it the type ignore."
        ) from error


def integer_column(values: pd.Series, persons: Persons) -> Column:
    kind = supports.kind(values.dropna().to_numpy(np.float64))
    return describe(values, kind, None, persons, inferred=True, pools=False)


def common_integer_column(x: np.ndarray) -> Column:
    """Return a type for all the cells of an array. Its bounds are its dtype's, or zero."""
    low, high = np.nanmin(x), np.nanmax(x)
    top = {np.dtype(bool): 1, np.dtype(np.uint8): 255}.get(x.dtype)
    kind = "bounded" if top else "count" if low >= 0 else "real"
    some = x.flat[np.random.default_rng(0).integers(x.size, size=supports.MAX_ROWS)]
    # Two neighbours make the grid 1, whatever rows come later.
    ends = [low, high, *((0, 1) if top else (int(low), int(low) + 1))]
    values = pd.Series(np.r_[some, ends].astype(float), name="").astype("Int64")
    bounds = top and (0.0, float(top))
    return describe(values, kind, bounds, Persons.apart(len(values)), inferred=False)


def _by_column(types: Mapping[Any, Any], names: list[Any]) -> dict[str, Any]:
    """Key types by their columns' names as text. Case and spacing count only where they must."""
    exact, stated = set(map(str, names)), set(map(str, types))
    loose: dict[str, list[str]] = {}
    for name in names:
        if str(name) not in stated:
            loose.setdefault(parsing.key(name), []).append(str(name))
    by_name = {}
    for name, kind in types.items():
        matches = [str(name)] if str(name) in exact else loose.get(parsing.key(name), [])
        if len(matches) != 1:
            raise ValueError(f"A type is given for {name!r}, but the columns are {names}.")
        by_name[matches[0]] = kind
    return by_name


def _name_reader(name: Any) -> str | None:
    """Return the reader that brings a name such as a date or a tuple back from its text."""
    with suppress(*_UNCONVERTIBLE):
        if (reader := dtypes.reader_of([name])) and dtypes.READERS[reader](str(name)) == name:
            return reader
    return None


def _kind(stored: pd.Series, given: Any, context: bool) -> _Kind:
    kind, details = _parse_type(given, stored.name)
    if kind == "ignore":
        raise LeftOut("ignored")
    values = dtypes.unwrapped(stored)
    if (present := values.dropna()).empty:
        raise LeftOut("empty")
    mixed = pd.api.types.infer_dtype(present).startswith("mixed")
    if mixed and not all(isinstance(value, Hashable) for value in present):
        raise TypeError("it holds lists or other containers")
    if kind is None:
        identifiers.screen(present, kind := infer_kind(present), context)
    return _Kind(kind, details, inferred=given is None)


def _parse_type(given: Any, name: Any) -> tuple[str | None, Any]:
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


def _order_labels(columns: list[Column], frame: pd.DataFrame) -> None:
    """Put unordered labels in the order that the other columns best predict.

    A label is an interval on a line, so neighbours should go with similar rows. This is Fisher's
    first linear discriminant, on the ranks of the other columns.
    """
    unordered = [c for c in columns if len(c.labels) > 2 and not (c.ordered or c.kind == "ordinal")]
    predictors = [c for c in columns if len(c.labels) <= 2 or c.ordered][:256]
    if not unordered or not predictors:
        return
    ranks = pd.DataFrame({i: c.numbers(frame[c.name]) for i, c in enumerate(predictors)}).rank(
        pct=True
    )
    axes, singular_values, _ = np.linalg.svd((ranks - ranks.mean()).fillna(0), full_matrices=False)
    whitened = pd.DataFrame(axes * (singular_values > 1e-8))
    for column in unordered:
        groups = whitened.groupby(column.numbers(frame[column.name]))
        means = groups.mean()
        direction = np.linalg.svd(means.mul(groups.size() ** 0.5, axis=0), False)[2][0]
        scores = (means @ direction).reindex(np.arange(len(column.labels)), fill_value=0)
        scores = scores * (-1 if scores.iloc[0] > scores.iloc[-1] else 1)
        column.labels = [
            column.labels[i] for i in np.argsort(scores.to_numpy().round(9), kind="stable")
        ]
