"""Finding the table in a CSV file or a spreadsheet, as people lay them out."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from probgen.cli import cells
from probgen.data.arrays import column_names
from probgen.data.parsing import key

PREVIEW = 500
MAX_TITLE_LINES = 30
Grid = list[list[str]]


class Hints(NamedTuple):
    """What the user, or the model, says about a file."""

    header: bool | None = None
    decimal: str | None = None
    names: Sequence[str] = ()  # The model's columns.
    labels: frozenset[str] = frozenset()  # The model's labels, never read as gaps in its columns.
    verbatim: frozenset[str] = frozenset()  # Keys of the columns whose labels count as written.
    keep_extra: bool = False  # Whether to keep the columns that the model lacks, as written.


class Layout(NamedTuple):
    first: int  # The first record of data.
    names: list[str] | None


def read_text(text: str, hints: Hints, notes: list[str]) -> pd.DataFrame:
    """Return the table in delimited text. Its index counts the rows, empty ones included."""
    if "\0" in text:
        raise ValueError("it is not text")
    text = re.sub(r"\Asep=.\r?\n", "", text).replace("\r\n", "\n").replace("\r", "\n")
    separator, grid = _preview(text)
    if all(
        len(row) == 1 and re.fullmatch(r"[-\d.e+]+(\s+[-\d.e+]+)+", row[0])
        for row in grid[1:] or [[]]
    ):
        raise ValueError("its numbers must be separated by commas, semicolons or tabs, not spaces")
    layout = _layout(grid, hints, notes)
    decimal = hints.decimal or cells.decimal_mark(grid[layout.first :], separator)
    stream = io.StringIO(text)
    for _ in islice(csv.reader(stream, delimiter=separator, skipinitialspace=True), layout.first):
        pass
    body = [row for row in grid[layout.first :] if any(row)]
    textual = {
        i
        for row in body
        for i, cell in enumerate(row)
        if re.fullmatch(r"0\d+|[A-Z]{2}", cell) and cell != "NA"
    }
    extra = _extra_columns(layout.names or (), hints)
    textual |= {
        i
        for i, name in enumerate(layout.names or ())
        if key(name) in hints.verbatim or name in extra
    }
    gaps = sorted(cells.GAPS)
    missing: Any = {i: [""] if i in textual else gaps for i in range(max(map(len, grid)))}
    try:
        frame = pd.read_csv(
            stream,
            sep=separator,
            header=None,
            skipinitialspace=True,
            decimal=decimal,
            keep_default_na=False,
            na_values=missing,
            dtype=dict.fromkeys(textual, str),
            low_memory=False,
        )
    except pd.errors.ParserError as error:
        match = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if match is None:
            raise
        expected, line, seen = map(int, match.groups())
        raise ValueError(f"line {line + layout.first} has {seen} cells, not {expected}") from None
    return _finished(frame, layout, decimal, hints, notes)


def read_sheet(sheet: pd.DataFrame, hints: Hints, notes: list[str]) -> pd.DataFrame:
    """Return the table in a spreadsheet's cells."""
    sheet = sheet.replace(r"^(?='+[=+\-@])", "'", regex=True)  # Here an apostrophe is no escape.
    grid = sheet[:PREVIEW].map(lambda v: "" if pd.isna(v) else str(v).strip()).to_numpy().tolist()
    layout = _layout(grid, hints, notes)
    frame = sheet[layout.first :].reset_index(drop=True)
    frame = frame.mask(frame.isin([""]))
    typed = [[v for v in row if isinstance(v, str)] for row in frame[:PREVIEW].to_numpy(object)]
    return _finished(frame, layout, hints.decimal or cells.decimal_mark(typed, "\t"), hints, notes)


def _extra_columns(names: Sequence[str], hints: Hints) -> set[str]:
    """Return the names of the columns that are to be kept as they are written."""
    model_keys = set(map(key, hints.names))
    return (
        {name for name in names if key(name) not in model_keys}
        if hints.keep_extra and model_keys
        else set()
    )


def _preview(text: str) -> tuple[str, Grid]:
    """Return the separator that cuts the most lines into equally many cells, and those lines."""
    start = text[: max(1 << 22, 3 * text.find("\n"))]
    start = start if len(start) == len(text) else start.rpartition("\n")[0]

    def grid(mark: str) -> Grid:
        rows = csv.reader(io.StringIO(start), delimiter=mark, skipinitialspace=True)
        try:
            return [[cell.strip() for cell in row] for row in islice(rows, PREVIEW)]
        except csv.Error:  # With the wrong mark, a long line is one overlong cell.
            return []

    def regularity(rows: Grid) -> float:
        sizes = Counter(len(row) for row in rows if row).most_common(1)
        return sizes[0][1] if sizes and sizes[0][0] > 1 else 0.5 * bool(sizes)

    grids = {mark: grid(mark) for mark in "\t;,|"}
    # A comma may as well be a decimal mark, so it has to do clearly better than the other marks.
    best = max(grids, key=lambda mark: regularity(grids[mark]) * (0.8 if mark in ",|" else 1))
    best = best if regularity(grids[best]) >= 1 else ","
    return best, grids[best]


def _layout(grid: Grid, hints: Hints, notes: list[str]) -> Layout:
    used = [i for i, row in enumerate(grid) if any(row)]
    if not used:
        raise ValueError("it is empty")
    columns = {j for i in used[len(used) // 2 :] for j, cell in enumerate(grid[i]) if cell}
    top = used[0]
    for i in used[: min(MAX_TITLE_LINES, len(used) - 1)]:
        filled = sum(map(bool, grid[i]))
        sparse = filled <= max(1, len(columns) / 2) and filled < len(columns)
        wordy = not any(map(cells.is_number, grid[i][:1])) and (len(columns) > 2 or grid[i][0])
        if not (sparse and wordy):
            top = i
            break
    below = [grid[i] for i in used if i > top]
    names = [cells.unescaped(name) for name in grid[top]]
    if names[0] not in hints.names:
        names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes it.
    header = hints.header
    if header is None and hints.names and set(map(key, hints.names)) <= set(map(key, names)):
        header = True
    if not (_is_header(names, below) if header is None else header):
        if top != used[0] and header is None:
            raise ValueError(f"line {used[0] + 1} has fewer cells than the rows below it")
        return Layout(used[0], None)
    if top != used[0]:
        notes.append(f"Took line {top + 1} for the header, and skipped the title above it.")
    if not below:
        raise ValueError("it has a header and no rows")
    return Layout(top + 1, names)


def _is_header(first: list[str], below: Grid) -> bool:
    """Names are text over numbers, or the 0, 1, 2, ... of a DataFrame that had no names."""
    named = [cell for cell in first if cell not in cells.GAPS]
    under = [
        [row[j] for row in below if j < len(row) and row[j] not in cells.GAPS]
        for j in range(len(first))
    ]
    ask = "so it may be column names or a row of data. Say which, with --header or --no-header"
    if named == [str(i) for i in range(len(named))]:
        if first[0] == "" or not all(cell.lstrip("-").isdigit() for v in under for cell in v):
            return True
        raise ValueError(f"its first line counts 0, 1, ..., {ask}")
    numeric = [cells.is_number(cell) for cell in first]
    pairs = [
        (cell, v)
        for cell, n, v in zip(first, numeric, under, strict=True)
        if not n and cell not in cells.GAPS
    ]
    if pairs and not any(numeric):
        return True
    if any(v and np.mean([*map(cells.is_number, v)]) > 0.5 for _, v in pairs):
        return True
    if first[0] == "" or not all(cell in v for cell, v in pairs):
        raise ValueError(f"its first line holds numbers, {ask}")
    return False


def _finished(
    frame: pd.DataFrame, layout: Layout, decimal: str, hints: Hints, notes: list[str]
) -> pd.DataFrame:
    names, empty = layout.names, frame.isna().all().tolist()
    if names is None:
        frame = frame.loc[:, ~np.array(empty)] if len(hints.names) != len(empty) else frame
        same_width = len(hints.names) == frame.shape[1]
        names = list(hints.names) if same_width else [f"x{i}" for i in range(frame.shape[1])]
    elif any(names[len(empty) :]) or not all(empty[len(names) :]):
        raise ValueError(f"{len(names)} names stand over {len(empty)} columns")
    else:
        # Unnamed columns that spreadsheets and data frames add: empty ones, and row labels.
        kept = [
            i
            for i, name in enumerate(names[: len(empty)])
            if name or ((i or hints.keep_extra) and not empty[i])
        ]
        frame, names = frame.iloc[:, kept], [names[i] or f"x{i}" * (i > 0) for i in kept]
    frame = frame.set_axis(names, axis=1)
    column_names(frame)  # Which refuses one that is used twice.
    cells.check_no_totals(frame.dropna(how="all"))
    extra = _extra_columns(names, hints)
    tidied = [
        cells.tidied(
            values.infer_objects(), decimal, hints.labels, key(name) in hints.verbatim, notes
        )
        if name not in extra
        else pd.Series([*map(cells.unescaped, values)], values.index, object, values.name)
        for name, values in frame.items()
    ]
    frame = pd.concat(tidied, axis=1)
    frame = frame.dropna(how="all") if frame.shape[1] > 1 else frame
    # Gaps and empty rows make floats of whole numbers.
    integers = (
        name for name in names if name not in extra and cells.is_whole(frame[name].dropna())
    )
    return frame.astype({name: "Int64" if frame[name].hasnans else "int64" for name in integers})
