"""A DataFrame's columns, matched by name and turned into numbers and back."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy from pandas import DataFrame

from probgen.data.arrays import select
from probgen.data.columns import Column
lazy from probgen.data.dtypes import READERS
lazy from probgen.data.inferring import infer, integer_column, pooled_integer_column


@dataclass
class Table:
    """The columns that a model has, and the names of those left out, each with the reason."""

    columns: list[Column]
    left_out: dict[str, str] = field(default_factory=dict)

    @classmethod
    def infer(
        cls, frame: DataFrame, types: Any = None, *, plain: bool = False, context: bool = False
    ) -> Self:
        """With `plain`, numbers are continuous unless `types` says otherwise.

        The columns of a `context` are only read, and never drawn.
        """
        return cls(*infer(frame, types, plain=plain, context=context))

    @classmethod
    def of_integers(cls, x: np.ndarray) -> Self:
        """Type each column of an array (N, D) by its support. None is a label, or is left out."""
        return cls([integer_column(pd.Series(v, name=i, dtype="Int64")) for i, v in enumerate(x.T)])

    @classmethod
    def of_cells(cls, x: np.ndarray, names: Iterable[str | int]) -> Self:
        """Give these columns the one type that suits all the integers in an array."""
        column = pooled_integer_column(x)
        return cls([replace(column, name=name) for name in names])

    @classmethod
    def from_json(cls, contents: dict[str, Any]) -> Self:
        return cls([Column(**column) for column in contents["columns"]], contents["left_out"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

    def __str__(self) -> str:
        lines = [(str(c.name), f"{c}{', with gaps' * c.gaps}") for c in self.columns]
        lines += [(name, f"left out: {reason}") for name, reason in self.left_out.items()]
        width = max(len(name) for name, _ in lines)
        return "\n".join(f"{name:{width}}  {facts}" for name, facts in lines)

    def numbers(self, frame: DataFrame, what: str, *, new_labels: bool = False) -> np.ndarray:
        """Return the table's columns as an array, in float32 if that is what they all are."""
        series = select(frame, self.names, what)
        all_float32 = all(values.dtype == np.float32 for values in series)
        x = np.empty((len(frame), len(series)), np.float32 if all_float32 else np.float64)
        for i, (column, values) in enumerate(zip(self.columns, series, strict=True)):
            x[:, i] = column.numbers(values, new_labels=new_labels)
        return x

    def frame(self, x: np.ndarray, *, draws: bool = True) -> DataFrame:
        """Return numbers as a DataFrame. Means, which are not draws, keep their fractions."""

        def values(column: Column, numbers: np.ndarray) -> pd.Series:
            if draws:
                return column.values(numbers)
            if levels := column.levels:
                nearest = np.interp(numbers, levels, range(len(levels))).round().astype(int)
                return column.values(np.take(levels, nearest))
            if column.labels or column.unit or column.origin:
                return column.values(numbers.round())
            return pd.Series(numbers)

        def name(column: Column) -> Any:
            return (
                READERS[column.name_reader](str(column.name)) if column.name_reader else column.name
            )

        pairs: Sequence[Any] = list(zip(self.columns, x.T, strict=True))
        return pd.DataFrame({name(column): values(column, numbers) for column, numbers in pairs})
