"""What is said about a table file, and what is kept of it once it is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd

from probgen.data.inferring import MAX_COLUMNS
from probgen.data.numerals import Numerals
from probgen.data.parsing import key


class Hints(NamedTuple):
    """What the user, or the model, says about a file."""

    header: bool | None = None
    decimal: str | None = None
    sep: str | None = None
    skip: int | None = None
    encoding: str | None = None
    na: Sequence[str] = ()
    names: Sequence[str] = ()  # The model's columns.
    labels: frozenset[str] = frozenset()  # The model's labels, never read as gaps in its columns.
    verbatim: frozenset[str] = frozenset()  # The keys of the columns that hold labels.
    ignored: frozenset[str] = frozenset()  # Those of the columns that are not to be read.


@dataclass
class Source:
    """A file's table as it is written, with its empty rows and its row labels.

    Attributes:
        lines: Where each row starts in a text file or a sheet, counting from 1.
        separator: Of a text file.
        formats: The number format of each column of a sheet.
        arrow: A Parquet file's own table.
        numerals: The notation of each column whose text was read as numbers.
    """

    cells: pd.DataFrame
    lines: Any = None
    separator: str | None = None
    formats: dict[str, str] = field(default_factory=dict)
    arrow: Any = None
    numerals: dict[str, Numerals] = field(default_factory=dict)

    def unused(self, names: Sequence[str]) -> list[str]:
        """Return the names of the columns other than these."""
        keys = set(map(key, names))
        return [name for name in self.cells.columns if key(name) not in keys]


class ErrorValue(str):
    """A sheet's error, such as #DIV/0!, as opposed to text that spells one."""


def check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns} columns, over the limit of {MAX_COLUMNS}. Use a .npy")
