"""A DataFrame's columns, matched by name and turned into numbers and back."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
lazy import pandas as pd
lazy from pandas import DataFrame

from probgen.data.arrays import column_names, select
from probgen.data.columns import Column
from probgen.data.design import read_groups
from probgen.data.persons import Persons
lazy from probgen.data.dtypes import READERS
lazy from probgen.data.inferring import common_integer_column, infer, integer_column

_AS_GROUPS = "; gives the rows' groups"
_GROUPED = (
    "Took rows that agree in the column %r for one person's, so a label needs five of its values "
    "to be kept. If it names no persons, %s."
)
_POOLED = (
    "Pooled the values of the column %r that fewer than five rows or groups hold, in %.2g%% of its "
    "cells. They are neither stored nor drawn. To keep them, give it the type %s."
)


@dataclass
class Table:
    """The columns that a model has, and the names of those left out, each with the reason.

    Attributes:
        group: The name of an identifier or a birthday that repeats, and gives the rows' groups.
    """

    columns: list[Column]
    left_out: dict[str, str] = field(default_factory=dict)
    group: str | None = None

    @classmethod
    def infer(
        cls,
        frame: DataFrame,
        types: Any = None,
        *,
        plain: bool = False,
        context: bool = False,
        groups: Any = None,
    ) -> Self:
        """With `plain`, numbers are continuous unless `types` says otherwise.

        The columns of a `context` are only read, and never drawn.
        """
        return cls(*infer(frame, types, plain=plain, context=context, groups=groups))

    @classmethod
    def of_integers(cls, x: np.ndarray, groups: Any) -> Self:
        """Type each column of an array (N, D) by its support. None is a label, or is left out."""
        frame = pd.DataFrame(x.astype(int) if x.dtype == bool else x, dtype="Int64")
        persons = Persons.of(frame, None if groups is None else read_groups(groups, x, len(x)))
        return cls([integer_column(values, persons) for _, values in frame.items()])

    @classmethod
    def of_cells(cls, x: np.ndarray, names: Iterable[str | int]) -> Self:
        """Give these columns the one type that suits all the integers in an array."""
        column = common_integer_column(x)
        return cls([replace(column, name=name) for name in names])

    @classmethod
    def from_json(cls, contents: dict[str, Any]) -> Self:
        columns = [Column(**column) for column in contents["columns"]]
        return cls(columns, contents["left_out"], contents["group"])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def names(self) -> list[Any]:
        return [column.name for column in self.columns]

    def groups_in(self, frame: Any) -> Any:
        """Return the column that stands for the groups, if there is one and the frame has it."""
        names = list(map(str, column_names(frame) or ()))
        return frame.iloc[:, names.index(self.group)] if self.group in names else None

    def persons_in(self, frame: DataFrame, groups: Any) -> np.ndarray:
        """Return whom each row is about, as it was when the types were inferred."""
        groups = self.groups_in(frame) if groups is None else groups
        groups = None if groups is None else read_groups(groups, frame, len(frame))
        return Persons.of(pd.concat(select(frame, self.names, "data"), axis=1), groups).ids

    def regrouped(self, frame: DataFrame, groups: Any, *, context: bool) -> Table:
        """Return it with the inferred types worked out again, for groups that it did not know."""
        types = {c.name: c.declaration for c in self.columns if not c.inferred}
        own = pd.concat(select(frame, self.names, "data"), axis=1, keys=self.names)
        table = Table.infer(own, types, context=context, groups=groups)
        for old, new in zip(self.columns, table.columns, strict=False):
            new.name_reader = old.name_reader
        return Table(table.columns, self.left_out | table.left_out)

    def report(self) -> None:
        """Log what was left out or pooled."""
        log = logging.getLogger("probgen").warning
        for name, reason in self.left_out.items():
            if reason != "ignored":
                log("Left out the column %r: %s.", name, reason)
        if self.group is not None:
            kept = self.group not in self.left_out
            log(_GROUPED, self.group, "pass other groups" if kept else "give it a type")
        for c in self.columns:
            if c.pooled:
                log(_POOLED, c.name, 100 * c.pooled, "ordinal" if c.levels else "categorical")

    def __str__(self) -> str:
        lines = [(str(c.name), f"{c}{', with gaps' * c.gaps}") for c in self.columns]
        lines += [(name, f"left out: {reason}") for name, reason in self.left_out.items()]
        lines = [(name, facts + _AS_GROUPS * (name == self.group)) for name, facts in lines]
        width = max(len(name) for name, _ in lines)
        return "\n".join(f"{name:{width}}  {facts}" for name, facts in lines)

    def numbers(
        self, frame: DataFrame, what: str, *, new_labels: bool = False, whole: bool = False
    ) -> np.ndarray:
        """Return the table's columns as an array, in float32 if that is what they all are.

        Args:
            whole: For a model that takes no gaps, a pooled cell gets a neighbouring row's value.
        """
        series = select(frame, self.names, what)
        all_float32 = all(values.dtype == np.float32 for values in series)
        x = np.empty((len(frame), len(series)), np.float32 if all_float32 else np.float64)
        for i, (column, values) in enumerate(zip(self.columns, series, strict=True)):
            x[:, i] = column.numbers(values, new_labels=new_labels)
            if whole and column.pooled:
                filled = pd.Series(x[:, i]).ffill().bfill().fillna([*column.levels, 0][0])
                x[:, i] = filled.where(values.notna().to_numpy())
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
