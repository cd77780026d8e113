"""One column of a table: its type, and its values as numbers.

A label's number is its place in the list, and a date's is its count of units since 1970.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from pandas import Series

KINDS = ("real", "positive", "bounded", "count", "boolean", "categorical", "date")
DATE_UNITS = {"M": "month", "D": "day", "s": "second", "ms": "millisecond"}


@dataclass
class Column:
    """All that a model keeps of a column. It is plain data, as JSON holds it.

    Attributes:
        dtype: pandas' name for the type in which it came, and comes back.
        step: The grid on which it is recorded, or 0 if there is none.
        low, high: The ends of its support, where it has them.
        bend: How far from a single end the code turns from a logarithm into a straight line.
        spikes: Values that have a mass of their own, each with the width that its code gets.
        gaps: Whether any cell was missing.
        usual: The mean of a number with gaps, which stands in for them in a context.
        unit, spelling, zone: Of a date: what it counts, how its text was written, its time zone.
        origin, month_end: Where a date's grid starts, and whether its months are their last days.
        categories: Those of a pandas categorical, in its own order.
    """

    name: str | int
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

    def __str__(self) -> str:
        if len(self.labels) == 1:
            return f"{self.kind}, always {self.labels[0]}"
        if self.kind == "categorical":
            shown = ", ".join(map(str, self.labels[:6])) + ", ..." * (len(self.labels) > 6)
            return f"categorical, {len(self.labels)} labels: {shown}"
        facts = [self.kind]
        if self.kind == "bounded":
            facts[0] += f" from {self.low:g} to {self.high:g}"
        if self.unit:
            facts.append(f"to {self.step:g} {DATE_UNITS[self.unit]}{'s' * (self.step != 1)}")
        elif self.step and not self.labels and (self.kind, self.step) != ("count", 1):
            facts.append(f"in steps of {self.step:g}")
        if self.spikes and not self.unit:
            facts.append(f"with a spike at {' and '.join(f'{at:g}' for at, _ in self.spikes)}")
        return ", ".join(facts)

    def numbers(self, values: "Series") -> np.ndarray:
        """Return values as float64, with NaN for the missing ones."""
        from probgen.space import parsing

        if self.labels:
            return self._places(values)
        if self.unit:
            times = parsing.dates(values, self.spelling, self.zone)
            return parsing.count_units(times, self.unit) - self.origin
        return parsing.numbers(values).to_numpy(np.float64, na_value=np.nan)

    def values(self, numbers: np.ndarray) -> "Series":
        """Return numbers on the column's grid as values of its own type."""
        import pandas as pd

        if self.labels:
            found = pd.Series(np.array(self.labels, object)[numbers.astype(int)])
        elif self.unit:
            # Only years of four digits can be written, and read back.
            ends = np.array(["1000-01-01", "9999-01-01"], f"M8[{self.unit}]").astype(float)
            times = (numbers + self.origin).clip(*ends).astype(np.int64).astype(f"M8[{self.unit}]")
            found = pd.Series(times)
            found = found + pd.offsets.MonthEnd(0) if self.month_end else found
            found = found.dt.tz_localize("UTC").dt.tz_convert(self.zone) if self.zone else found
            if not self.dtype.startswith("datetime"):
                found = found.astype(str) if self.spelling else found.dt.date
        elif "int" in self.dtype.lower():
            limits = np.iinfo(self.dtype.lower().removesuffix("[pyarrow]"))
            found = pd.Series(numbers.clip(limits.min, np.nextafter(limits.max + 1.0, 0)) // 1)
        else:
            found = pd.Series(numbers)
        if self.categories:
            return found.astype(pd.CategoricalDtype(pd.Index(self.categories), self.ordered))
        return found.astype(self.dtype)  # type: ignore[call-overload]

    def _places(self, values: "Series") -> np.ndarray:
        from probgen.space import parsing

        # A label may come back from a file in another type, case or spacing.
        loose = {parsing.key(label): i for i, label in enumerate(self.labels)}
        exact = {label: i for i, label in enumerate(self.labels)}
        codes, seen = values.factorize()
        places = [exact.get(label, loose.get(parsing.key(label))) for label in seen]
        if None in places:
            raise ValueError(
                f"The column {self.name!r} holds {seen[places.index(None)]!r}, a label that the "
                f"model has not seen ({self}). Correct it or make it missing, or fit again."
            )
        return np.array([*places, np.nan], np.float64)[codes]
