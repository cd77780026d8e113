"""Delimited text, in and out. Every line is part of a row, or the file is refused."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy from bs4 import UnicodeDammit

from probgen.cli.tables import formulas, layout
from probgen.cli.tables.source import Hints, Source, check_width

PREVIEW_CHARACTERS = 1 << 20
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


def read(data: bytes, hints: Hints, notes: list[str]) -> Source:
    text = (
        data.decode(hints.encoding).removeprefix("\ufeff")
        if hints.encoding
        else UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    )
    if "\0" in text:
        raise ValueError("it is not text, or needs its --encoding")
    csv.field_size_limit(2**31 - 1)
    stated = re.match(r'"?sep=(.)"?[,;]*[\r\n]', text)  # Excel's own hint.
    start = max(hints.skip or 0, bool(stated))
    text = _after(text, start)
    if hints.skip:
        notes.append(f"Skipped the lines above line {start + 1}.")
    head = text[: max(PREVIEW_CHARACTERS, 3 * text.find("\n"))]
    separator = hints.sep or (stated[1] if stated else _separator(head))
    grid, ends = _preview(head, separator, whole=len(head) == len(text))
    check_width(max(map(len, grid), default=0))
    spaced = r"[-\d.e+]+(\s+[-\d.e+]+)+"
    if not hints.sep and all(len(r) == 1 and re.fullmatch(spaced, r[0]) for r in grid[1:] or [[]]):
        raise ValueError("its numbers are separated by spaces. Pass --sep ' '")
    first, names = layout.find(grid, start, hints, notes)
    above = ends[first - 1] if first else 0
    body, top = _after(text, above), grid[first] if names is None else names
    cells = _regular(body, separator, len(top))
    lines: Any = start + above + 1 + np.arange(0 if cells is None else len(cells))
    if cells is None:
        cells, lines = _irregular(body, separator, top, start + above, notes)
    kept = layout.named(cells, names, hints, notes)
    columns = {name: _unescaped(cells[j]) for j, name in kept.items()}
    return Source(pd.DataFrame(columns, copy=False), lines, separator)


def write(file: BinaryIO, frame: pd.DataFrame, separator: str) -> None:
    words = [name for name, values in frame.items() if values.dtype.kind not in "biufM"]
    frame = frame.copy(deep=False)
    for name in words:
        frame[name] = frame[name].astype(object).map(formulas.escaped).where(frame[name].notna())
    names = list(map(formulas.escaped, frame.columns))
    # With quotes round all text, a spreadsheet that splits on another mark finds no formula.
    risky = r"[;\t|\r]|,\s*[=+\-@]"
    texts = (pd.Series(names), *(frame[name].dropna() for name in words))
    quoted = any(values.astype(str).str.contains(risky).any() for values in texts)
    quoting: Any = csv.QUOTE_NONNUMERIC if quoted else csv.QUOTE_MINIMAL
    frame.to_csv(file, sep=separator, index=False, header=names, quoting=quoting)


def _after(text: str, lines: int) -> str:
    return text[max((m.end() for m in islice(_LINE.finditer(text), lines)), default=0) :]


def _reader(text: str, separator: str, *, strict: bool) -> Any:
    stream = io.StringIO(text, newline="")
    return csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)


def _preview(head: str, separator: str, *, whole: bool) -> tuple[layout.Grid, list[int]]:
    """Return the first records, and the line on which each ends."""
    reader, grid, ends = _reader(head, separator, strict=False), [], []
    for row in islice(reader, layout.PREVIEW):
        grid.append([formulas.unescaped(c) if c[:1] == "'" else c for c in map(str.strip, row)])
        ends.append(reader.line_num)
    return (grid if whole or len(grid) < 3 else grid[:-1]), ends


def _separator(head: str) -> str:
    """Return the mark that cuts the most lines into equally many cells."""

    def regularity(mark: str) -> float:
        rows = islice(_reader(head, mark, strict=False), layout.PREVIEW)
        sizes = Counter(len(row) for row in rows if row).most_common(1)
        # A comma may as well be a decimal mark, so it has to do clearly better than the others.
        return sizes[0][1] * (0.8 if mark in ",|" else 1) if sizes and sizes[0][0] > 1 else 0

    return max(",\t;|", key=regularity)


def _regular(body: str, separator: str, width: int) -> pd.DataFrame | None:
    """Return the cells, quickly, if each line is one whole row. Arrow checks no quotes itself."""
    data, mark = body.encode(), re.escape(separator)
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{mark}]*)'
    lines = rf"\A(?:{cell}(?:{mark}|\r?\n))*{cell}\z"
    if separator == " " or not separator.isascii():
        return None
    if b'"' in data and not pc.match_substring_regex(pa.scalar(data), lines).as_py():
        return None
    names = list(map(str, range(width)))
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.large_string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        if len(table) == data.count(b"\n") + (not data.endswith(b"\n")):
            return table.to_pandas().set_axis(range(width), axis=1)
    return None


def _irregular(
    body: str, separator: str, top: list[str], above: int, notes: list[str]
) -> tuple[pd.DataFrame, list[int]]:
    """Return the cells and each row's line, or raise ValueError naming the line at fault."""
    width, rows, lines, blank = len(top), [], [], 0
    needed = max(j for j, cell in enumerate(top) if cell) + 1
    for line, row in _records(body, separator, width, above):
        if width > 1 and len(row) < needed and not any(map(str.strip, row)):
            blank += 1  # In a single column it is a gap.
            continue
        if (width > 1 and len(row) < needed) or any(map(str.strip, row[width:])):
            raise ValueError(
                f"line {line} has {len(row)} cell{'s' * (len(row) > 1)}, not {width}. Correct or "
                "delete it, or pass --sep or --skip if the separator or the header was mistaken"
            )
        rows.append(row if len(row) == width else (row + [""] * width)[:width])
        lines.append(line)
    if blank:
        notes.append(f"Skipped {blank} blank line{'s' * (blank > 1)}.")
    cells = pd.DataFrame(rows, columns=range(width), dtype="str")
    return cells.mask(cells == ""), lines


def _records(body: str, separator: str, width: int, above: int) -> Iterator[tuple[int, list[str]]]:
    reader, line = _reader(body, separator, strict=True), above + 1
    try:
        for row in reader:
            # Two stray quotes can pair up, and make one cell of all the rows between them.
            breaks = above + reader.line_num - line
            if breaks and width > 1:
                inner = (c.count(separator) for c in row if "\n" in c or "\r" in c)
                if max(inner) >= breaks * (width - 1) > 1:
                    raise csv.Error
            yield line, row
            line += breaks + 1
    except csv.Error:
        raise ValueError(
            f"line {line} opens a quote that does not close at the end of its cell. Delete the "
            'quote, or write the cell as "a ""quoted"" word"'
        ) from None


def _unescaped(text: pd.Series) -> pd.Series:
    marked = text.str.startswith("'")
    return text.mask(marked, text[marked].map(formulas.unescaped)) if marked.any() else text
