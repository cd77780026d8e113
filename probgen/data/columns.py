"""One column of a table: its type, and its values as numbers.

A label's number is its index in the list, and a date's is its count of units since 1970.
Numbers too large for float64 to tell apart are counted from the column's origin.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from pandas import Series

lazy from probgen.data import dates, dtypes, parsing

KINDS = ("real", "positive", "bounded", "count", "ordinal", "boolean", "categorical", "date")
DATE_UNITS = {
    "M": "month",
    "D": "day",
    "s": "second",
    "ms": "millisecond",
    "us": "microsecond",
    "ns": "nanosecond",
}


@dataclass
class Column:
    """All that a model keeps of a column. It is plain data, as JSON holds it.

    Attributes:
        dtype: The name of the dtype in which it came, and comes back.
        storage: That of the Arrow or Sparse dtype that wraps it, if any.
        reader, name_reader: The Python type of its values, and of its name, where JSON lacks it.
        levels: The values of an ordinal column of numbers, rising.
        step: The grid on which it is recorded, or 0 if there is none.
        low, high: The bounds of its support, where it has them.
        bend: The scale of the inverse softplus that codes a column bounded on one side.
        spikes: Point masses, each with the width that its code gets.
        gaps: Whether any cell was missing.
        usual: The mean of a numeric column with gaps, for mean imputation in a context.
        unit, spelling, zone: Of a date: what it counts, its text's format, its time zone.
        origin: Where its grid starts. It is exact, as an int, where it is large.
        month_end: Whether a date's months are their last days.
        wall_clock: Whether a date is counted in local time, and not in UTC.
        categories, category_dtype: Those of a pandas categorical, in its own order.
        inferred: Whether its type is a guess, so that other values are unlikely but possible.
        pooled: The share of its cells whose label or level was too rare to be stored.
    """

    name: str | int | float
    kind: str
    dtype: str
    step: float = 0.0
    low: float | None = None
    high: float | None = None
    bend: float = 1.0
    spikes: list[list[float]] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    categories: list[Any] = field(default_factory=list)
    ordered: bool = False
    gaps: bool = False
    usual: float = 0.0
    unit: str | None = None
    spelling: str | None = None
    zone: str | None = None
    origin: float = 0.0
    month_end: bool = False
    storage: str | None = None
    reader: str | None = None
    name_reader: str | None = None
    category_dtype: str | None = None
    wall_clock: bool = False
    levels: list[float] = field(default_factory=list)
    inferred: bool = False
    pooled: float = 0.0

    @property
    def is_whole(self) -> bool:
        """Whether it holds integers, as numbers and on a grid through zero."""
        return "int" in self.dtype.lower() and not (self.labels or self.levels or self.unit)

    @property
    def declaration(self) -> str:
        """What `types=` would say to give it this type."""
        if self.kind == "bounded":
            return f"bounded:{self.low}:{self.high}"
        if self.spelling:
            return f"date:{self.spelling}"
        plain = self.kind == "real" and not (self.step or self.spikes)
        return "continuous" if plain else self.kind

    def __str__(self) -> str:
        return self._type_text() + f"; rare ones, {self.pooled:.1%}, pooled" * (self.pooled > 0)

    def _type_text(self) -> str:
        if len(self.labels) == 1:
            return f"{self.kind}, always {self.labels[0]}"
        if self.kind in ("categorical", "ordinal"):
            names = self.labels or [self._text(level) for level in self.levels]
            shown = ", ".join(map(str, names[:6])) + ", ..." * (len(names) > 6)
            return f"{self.kind}, {len(names)} {'labels' if self.labels else 'values'}: {shown}"
        facts = [self.kind]
        if self.kind == "bounded":
            facts[0] += f" from {self.low:g} to {self.high:g}"
        if self.unit:
            facts.append(f"to {self.step:g} {DATE_UNITS[self.unit]}{'s' * (self.step != 1)}")
        elif self.step and not self.labels and (self.kind, self.step) != ("count", 1):
            facts.append(f"in steps of {self.step:g}")
        if self.spikes and not self.unit:
            facts.append(f"with a spike at {' and '.join(self._text(at) for at, _ in self.spikes)}")
        return ", ".join(facts)

    def numbers(self, values: Series, *, new_labels: bool = False) -> np.ndarray:
        """Return values as float64, with NaN for the missing and the pooled ones.

        Args:
            new_labels: Whether an inferred column takes them, as the number after its last. Pooled
                ones then count as new.
        """
        values = dtypes.unwrapped(values)
        if self.labels:
            return self._label_indices(values, new_labels and self.inferred)
        if not self.unit and not self.origin:
            x = parsing.numbers(values).to_numpy(np.float64, na_value=np.nan)
            if self.pooled and not new_labels:
                return np.where(np.isin(np.float32(x), np.float32(self.levels)), x, np.nan)
            return x
        x, present = np.full(len(values), np.nan), values.notna().to_numpy()
        if self.unit and present.any():
            x[present] = dates.numbers(self, values[present])
        elif present.any():
            x[present] = self.from_origin(parsing.numbers(values)[present].to_numpy(object))
        return x

    def values(self, numbers: np.ndarray) -> Series:
        """Return numbers on the column's grid as values of its own type."""
        if self.labels:
            series = self._typed_labels().iloc[numbers.astype(int)].reset_index(drop=True)
        else:
            series = dates.values(self, numbers) if self.unit else self._typed_numbers(numbers)
        return dtypes.wrapped(series, dtypes.parse(self.storage)) if self.storage else series

    def from_origin(self, exact: np.ndarray) -> np.ndarray:
        """Return values less the origin, which is taken away before they are rounded to float64."""
        return (exact.astype(object) - int(self.origin) if self.origin else exact).astype(float)

    def integers(self, numbers: np.ndarray, low: int, high: int, dtype: np.dtype) -> np.ndarray:
        """Undo `from_origin`. What lies beyond low or high goes to the last point of the grid."""
        origin, step = int(self.origin), max(1, int(self.step))
        low, high = -((origin - low) // step * step), (high - origin) // step * step
        numbers = np.floor(numbers.astype(float))
        below, above = numbers <= float(low), numbers >= float(high)
        inside = np.where(below | above, 0, numbers)
        integers = np.array([int(x) + origin for x in inside] if origin else inside, dtype)
        integers[below], integers[above] = low + origin, high + origin
        return integers

    def _text(self, number: float) -> str:
        return str(int(number) + int(self.origin)) if self.origin else f"{number:g}"

    def _typed_numbers(self, numbers: np.ndarray) -> Series:
        dtype = dtypes.parse(self.dtype)
        base = getattr(dtype, "numpy_dtype", dtype)
        if base.kind in "iu":
            numbers = self.integers(numbers, np.iinfo(base).min, np.iinfo(base).max, base)
        elif base.kind == "f":
            numbers = numbers.clip(np.finfo(base).min, np.finfo(base).max)
        if self.reader:
            return dtypes.from_plain(map(str, numbers.tolist()), object, self.reader)
        return pd.Series(numbers).astype(dtype)

    def _typed_labels(self) -> Series:
        if not self.categories:
            return dtypes.from_plain(self.labels, dtypes.parse(self.dtype), self.reader)
        categories = pd.Index(self.categories)
        if self.category_dtype:
            dtype = dtypes.parse(self.category_dtype)
            categories = pd.Index(dtypes.from_plain(self.categories, dtype, self.reader), dtype)
        code = {label: i for i, label in enumerate(self.categories)}
        codes = [code[label] for label in self.labels]
        return pd.Series(pd.Categorical.from_codes(codes, categories, self.ordered))

    def _label_indices(self, values: Series, new_labels: bool) -> np.ndarray:
        # A label may come back from a file in another type, case or spacing.
        loose = {parsing.key(label): i for i, label in enumerate(self.labels)}
        exact = {label: i for i, label in enumerate(self.labels)}
        codes, seen = values.factorize()
        indices = [exact.get(dtypes.plain(label), loose.get(parsing.key(label))) for label in seen]
        if new_labels or self.pooled:
            other: Any = len(self.labels) if new_labels else np.nan
            indices = [other if index is None else index for index in indices]
        if None in indices:
            raise ValueError(
                f"The column {self.name!r} holds {seen[indices.index(None)]!r}, a label that the "
                f"model has not seen ({self}). Correct it or make it missing, or fit again."
            )
        return np.array([*indices, np.nan], np.float64)[codes]
