"""Filling in a `Column` of a known type from its values, and checking that it holds them."""

from typing import Any

import numpy as np
import pandas as pd

from probgen.data import dates, dtypes, parsing, supports
from probgen.data.columns import Column
from probgen.data.identifiers import LeftOut
from probgen.data.persons import Persons

MAX_LABELS = 10_000


def describe(
    stored: pd.Series,
    kind: str,
    details: Any,
    persons: Persons,
    *,
    inferred: bool,
    context: bool = False,
    pools: bool = True,
) -> Column:
    """Return the column of a type, with the bounds or the date format in `details`.

    Args:
        inferred: Whether the type is a guess, which may be narrowed to ordinal.
        context: Whether it is only read, and so need not be able to come back.
        pools: Whether an inferred column may lose its rare values, or be left out for having few.
    """
    values = dtypes.unwrapped(stored)
    present, storage = values.dropna(), None if values is stored else dtypes.name(stored.dtype)
    categorical = isinstance(values.dtype, pd.CategoricalDtype)
    labelled = kind in ("boolean", "categorical") or (kind == "ordinal" and categorical)
    if categorical and not labelled:
        present, storage = present.astype(values.cat.categories.dtype), None
    name: Any = values.name
    column = Column(name, kind, dtypes.name(present.dtype), storage=storage)
    column.gaps, column.inferred = len(present) < len(values), inferred
    persons, pools = persons.take(values.notna().to_numpy()), pools and inferred
    if pools and persons.are_few:
        raise LeftOut("known for fewer than five rows or groups")
    if labelled:
        present = _pooled(column, present, persons) if pools else present
        _describe_labels(column, present)
    elif kind == "date":
        dates.describe(column, present, details or None)
    else:
        may_be_ordinal = inferred and not context
        _describe_numbers(
            column, values, details, persons, may_be_ordinal=may_be_ordinal, pools=pools
        )
    if column.gaps and not column.labels:
        column.usual = float(np.nanmean(column.numbers(present)))
    if not context:
        _check_round_trip(column, present, stored.dtype)
    return column


def _check_round_trip(column: Column, values: pd.Series, dtype: Any) -> None:
    """Refuse, before any training, a column that a saved model could not write as it came."""
    if not (column.labels or column.levels or column.storage or column.zone):
        return
    values = values[~np.isnan(column.numbers(values))] if column.pooled else values
    exact = column.labels or (column.levels and values.dtype.kind in "iu")
    examples = values.drop_duplicates() if exact else values.iloc[:1]
    round_trip = column.values(column.numbers(examples))
    round_trip.array.take([0])  # pandas cannot index every Arrow type, and `impute` has to.
    if (column.storage and round_trip.dtype != dtype) or (
        exact and dtypes.unwrapped(round_trip).tolist() != examples.tolist()
    ):
        raise TypeError("a model's file cannot hold its values exactly")


def _describe_numbers(
    column: Column, values: pd.Series, details: Any, persons: Persons, **options: bool
) -> None:
    if column.kind == "ordinal" and pd.to_numeric(values.astype(object), "coerce").isna().all():
        raise ValueError(
            f"The column {column.name!r} is to be ordinal, but its values have no order. Make them "
            "numbers or a pandas categorical, or give it the type categorical."
        )
    x, present = parsing.numbers(values).dropna(), values.dropna()
    value_type = pd.api.types.infer_dtype(present)
    if value_type in ("integer", "string"):  # A gap among objects has made floats of them.
        x = parsing.numbers(present)
    exact: np.ndarray = x.to_numpy(getattr(x.dtype, "numpy_dtype", None))
    if not np.isfinite(exact).all():
        raise ValueError(f"The column {values.name!r} holds an infinity. Make it missing.")
    column.dtype = str(x.dtype)
    if value_type == "decimal":
        column.reader = "Decimal"
    elif values.dtype == object and value_type in ("integer", "floating", "mixed-integer-float"):
        column.storage = column.storage or "object"
    elif values.dtype.kind not in "biuf":  # Numbers written as text come back as numbers.
        column.storage = None
    supports.describe(column, exact, details, persons, **options)
    if len(column.levels) > MAX_LABELS:
        raise _too_many(column, len(column.levels), MAX_LABELS)
    wide = value_type in ("integer", "decimal") and (
        column.reader or np.abs(exact * 1.0).max() >= 2**53
    )
    if wide and not column.pooled and len(np.unique(column.numbers(present))) < present.nunique():
        raise ValueError(
            f"The column {values.name!r} has values that differ only past the 16 digits of "
            "float64. Round them, or give the column the type categorical."
        )


def _pooled(column: Column, values: pd.Series, persons: Persons) -> pd.Series:
    """Return the cells whose label enough persons have, and note the share of the others."""
    codes = values.factorize()[0]
    common = (persons.holding(codes) >= persons.least)[codes]
    if not common.any():
        raise LeftOut("made of labels that fewer than five rows or groups have")
    column.pooled = float(1 - common.mean())
    return values[common]


def _describe_labels(column: Column, values: pd.Series) -> None:
    categorical = isinstance(values.dtype, pd.CategoricalDtype)
    if categorical:
        labels = values.cat.remove_unused_categories().cat.categories.tolist()
    else:
        labels = values.drop_duplicates().tolist()
        labels = sorted(labels, key=None if values.dtype.kind in "biuf" else parsing.key)
    if len(labels) > (limit := 2 if column.kind == "boolean" else MAX_LABELS):
        raise _too_many(column, len(labels), limit)
    column.labels, column.step = list(map(dtypes.plain, labels)), 1.0
    column.ordered = getattr(values.dtype, "ordered", values.dtype.kind in "biuf")
    label_dtype = values.cat.categories.dtype if categorical else values.dtype
    column.reader = dtypes.reader_of(labels) if label_dtype == np.dtype(object) else None
    if categorical:
        declared = values.cat.categories  # Unused ones too, unless they could be identifiers.
        kept = len(declared) <= len(labels) + 10 and not column.pooled
        kept |= isinstance(label_dtype, pd.IntervalDtype)
        column.categories = list(map(dtypes.plain, declared if kept else labels))
        column.category_dtype = dtypes.name(label_dtype)


def _too_many(column: Column, count: int, limit: int) -> ValueError:
    return ValueError(
        f"The column {column.name!r} has {count} different values, and the type {column.kind} "
        f"allows {limit}. Merge some, or give it another type."
    )
