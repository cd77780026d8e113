"""Finding the table in a text file or a sheet, as people lay them out."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from probgen.cli.tables.columns import GAPS
from probgen.cli.tables.source import Hints, Source
from probgen.data.numerals import is_number
from probgen.data.parsing import key

PREVIEW = 500
MAX_TITLE_LINES = 30
_SUMMARY = re.compile(
    r"((grand |sub-?)?totals?\b.*|(sum|summe|gesamt|average|avg|mean|median):?|(source|notes?):.*)",
    re.IGNORECASE,
)
Grid = list[list[str]]


class Layout(NamedTuple):
    first: int  # The first record of data.
    names: list[str] | None


def find(grid: Grid, start: int, hints: Hints, notes: list[str]) -> Layout:
    """Find the header among the first records, which follow `start` lines."""
    used = [i for i, row in enumerate(grid) if any(row)]
    if not used:
        raise ValueError("it is empty" + " below the lines that --skip skips" * bool(hints.skip))
    top = used[0] if hints.skip is not None else _below_title(grid, used)
    below, names = [grid[i] for i in used if i > top], list(grid[top])
    if names[0] not in hints.names:
        names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes it.
    header = hints.header
    if header is None and hints.names and set(map(key, hints.names)) <= set(map(key, names)):
        header = True
    if not (_is_header(names, below) if header is None else header):
        if top != used[0] and header is None:
            raise ValueError(
                f"line {start + used[0] + 1} has fewer cells than the rows below it. Pass --skip "
                "if it is a title, or --sep ';' for one column with decimal commas"
            )
        return Layout(used[0], None)
    if top != used[0]:
        notes.append(
            f"Took line {start + top + 1} for the header, and skipped the title above it. To "
            "choose another, pass --skip."
        )
    return Layout(top + 1, names)


def _below_title(grid: Grid, used: list[int]) -> int:
    columns = {j for i in used[len(used) // 2 :] for j, cell in enumerate(grid[i]) if cell}
    for i in used[: min(MAX_TITLE_LINES, len(used) - 1)]:
        filled = sum(map(bool, grid[i]))
        sparse = filled <= max(1, len(columns) / 2) and filled < len(columns)
        wordy = not any(map(is_number, grid[i][:1])) and (len(columns) > 2 or grid[i][0])
        if not (sparse and wordy):
            return i
    return used[0]


def _is_header(first: list[str], below: Grid) -> bool:
    """Names are text over numbers, or the 0, 1, 2, ... of a DataFrame that had no names."""

    def under(j: int) -> list[str]:
        return [row[j] for row in below if j < len(row) and row[j] not in GAPS]

    named = [cell for cell in first if cell not in GAPS]
    ask = "so it may be column names or a row of data. Say which, with --header or --no-header"
    if named == [str(i) for i in range(len(named))]:
        cells = (cell for j in range(len(first)) for cell in under(j))
        if first[0] == "" or not all(cell.lstrip("-").isdigit() for cell in cells):
            return True
        raise ValueError(f"its first line counts 0, 1, ..., {ask}")
    words = [j for j, cell in enumerate(first) if cell not in GAPS and not is_number(cell)]
    if len(words) == len(named):
        return True
    if any(under(j) and np.mean([*map(is_number, under(j))]) > 0.5 for j in words):
        return True
    if first[0] == "" or not all(first[j] in under(j) for j in words):
        raise ValueError(f"its first line holds numbers, {ask}")
    return False


def named(
    cells: pd.DataFrame, names: list[str] | None, hints: Hints, notes: list[str]
) -> dict[int, str]:
    """Return the names of the columns by position, less the empty ones that have none.

    An unnamed first column holds row labels, and its name is "".
    """
    if cells.empty:
        raise ValueError("it has a header and no rows")
    if names is None and len(hints.names) == cells.shape[1]:
        return dict(enumerate(hints.names))
    kept = [j for j in range(cells.shape[1]) if (names and names[j]) or cells[j].notna().any()]
    if skipped := cells.shape[1] - len(kept):
        notes.append(f"Skipped {skipped} empty column{'s' * (skipped > 1)}.")
    if names is None:
        notes.append("Took the first line for a row of data. If it holds names, pass --header.")
        defaults = [f"x{i}" for i in range(len(kept))]
        return dict(
            zip(kept, hints.names if len(hints.names) == len(kept) else defaults, strict=True)
        )
    by_position = {j: names[j] or f"x{j}" * (j > 0) for j in kept}
    name, count = Counter(by_position.values()).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} columns are named {name!r}. Give each its own name")
    return by_position


def check_rows(source: Source, hints: Hints) -> None:
    """Refuse a repeated header, a sum or a footnote, which would pass for a row."""
    cells = source.cells
    repeats = np.arange(len(cells))
    for name in filter(None, cells):
        values = cells[name] if len(repeats) == len(cells) else cells[name].iloc[repeats]
        if not len(repeats := repeats[(values == name).to_numpy(bool)]):
            break
    if len(repeats) and cells.shape[1] > 1:
        raise ValueError(f"line {source.lines[repeats[0]]} repeats the header. Delete it")
    for row, values in cells.iloc[-PREVIEW:].dropna(how="all").iloc[-3:].iterrows():
        words = ((n, v) for n, v in values.items() if isinstance(v, str) and not is_number(v))
        name, cell = next(words, ("", ""))
        label = cell in hints.labels or key(name) in hints.verbatim
        if _SUMMARY.fullmatch(cell.strip()) and not label and (cells[name] == cell).sum() == 1:
            raise ValueError(
                f"line {source.lines[row]} holds {cell!r}, so it seems to be no row of data. "
                f'Delete it, or if that is a label, fit with --type "{name}=categorical"'
            )
