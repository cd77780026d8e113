"""Excel's sheets, in and out. Cells keep their types."""

import re
from collections.abc import Mapping
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
lazy import openpyxl
lazy from openpyxl.utils.exceptions import IllegalCharacterError

from probgen.cli.tables import layout
from probgen.cli.tables.source import ErrorValue, Hints, Source

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = (1 << 20) - 1, 1 << 14, (1 << 15) - 1
MAX_CELLS = 1 << 28
_PADDED = re.compile("0{3,15}")  # The format that shows a code, such as a postcode, with its zeros.


def read(path: Path, hints: Hints, notes: list[str]) -> Source:
    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        _check_width(max(sheet.max_column or 0 for sheet in book.worksheets))
    book = openpyxl.load_workbook(path, data_only=True)
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheet = max(visible, key=lambda sheet: len(_filled(sheet)))
    if len(visible) > 1:
        notes.append(f"Read only the largest sheet, {sheet.title!r}.")
    _check_computed(path, sheet)
    filled, start = _filled(sheet), hints.skip or 0
    height, width = (max((at[axis] for at in filled), default=0) for axis in (0, 1))
    _check_width(width)
    if height * width > MAX_CELLS:
        raise ValueError(f"it exceeds the limit of {MAX_CELLS} cells. Use a .csv file")
    grid = np.full((height, width), None, object)
    for (i, j), cell in filled.items():
        grid[i - 1, j - 1] = _value(cell)
    head = grid[start : start + layout.PREVIEW]
    preview = [["" if v is None else str(v).strip() for v in row] for row in head]
    first, names = layout.find(preview, start, hints, notes)
    first += start
    for merged in sheet.merged_cells.ranges:
        left, top, right, bottom = merged.bounds
        if first < top <= height and left <= width:
            grid[top - 1 : bottom, left - 1 : right] = grid[top - 1, left - 1]
    cells = pd.DataFrame(grid[first:], dtype=object)
    kept = layout.named(cells, names, hints, notes)
    formats = {j - 1: cell.number_format for (i, j), cell in filled.items() if i > first}
    return Source(
        cells[list(kept)].set_axis(list(kept.values()), axis=1),
        first + 1 + np.arange(len(cells)),
        formats={name: formats[j] for j, name in kept.items() if j in formats},
    )


def write(file: BinaryIO, frame: pd.DataFrame, formats: Mapping[str, str]) -> None:
    if frame.shape[1] > MAX_COLUMNS:
        raise ValueError(f"A sheet holds {MAX_COLUMNS} columns. Write a .csv or a .parquet file.")
    book = openpyxl.Workbook()
    for j, (name, values) in enumerate(frame.items(), 1):
        # A sheet has no time zones, and keeps 15 digits.
        long = values.dtype.kind in "iu" and bool((values.abs() >= 10**15).any())
        values = values.astype("string") if long or hasattr(values.dtype, "tz") else values
        if values.dtype.name.lower() == "float32":  # So that 4.2 does not become 4.19999981.
            values = pd.Series(
                values.to_numpy(np.float32, na_value=np.nan).astype(str).astype(float)
            )
        for i, value in enumerate([name, *values.astype(object).where(values.notna(), None)], 1):
            if value is not None:
                _put(book.active.cell(i, j), value, formats.get(str(name), "General"))
    book.save(file)


def _value(cell: Any) -> Any:
    if cell.data_type == "e":
        return ErrorValue(cell.value)
    if type(cell.value) is int and cell.value >= 0 and _PADDED.fullmatch(cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _put(cell: Any, value: Any, number_format: str) -> None:
    value = value.item() if isinstance(value, np.number | np.bool_) else value
    if isinstance(value, str) and _PADDED.fullmatch(number_format) and value.isdecimal():
        value = int(value) if len(value) == len(number_format) else value
    zoned = isinstance(value, datetime) and value.tzinfo
    if zoned or not isinstance(value, openpyxl.cell.cell.KNOWN_TYPES) or value in (np.inf, -np.inf):
        value = str(value)
    if isinstance(value, str) and len(value) > MAX_CHARACTERS:
        raise ValueError(f"A sheet's cell holds {MAX_CHARACTERS} characters. Write a .csv file.")
    try:
        cell.value = str(value) if isinstance(value, str) else value
    except IllegalCharacterError:
        raise ValueError("A label holds a control character. Write a .csv file instead.") from None
    if isinstance(value, str):  # Else text may be taken for a formula or an error.
        cell.data_type = "e" if isinstance(value, ErrorValue) else "s"
        return
    if type(value) in (int, float, Decimal):  # openpyxl would round it to 16 digits.
        cell.value, cell.data_type = str(value), "n"
    dated = openpyxl.styles.numbers.is_date_format(number_format)
    if number_format != "General" and dated == (cell.data_type == "d"):
        cell.number_format = number_format


def _filled(sheet: Any) -> dict[tuple[int, int], Any]:
    # `iter_rows` would make every cell up to the farthest one that has a format.
    return {at: cell for at, cell in sheet._cells.items() if cell.value not in (None, "")}


def _check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"it has {columns} columns, and a sheet holds {MAX_COLUMNS}. Use a .csv")


def _check_computed(path: Path, sheet: Any) -> None:
    """Refuse a formula that was saved without its result, which would pass for a gap."""
    empty = {at for at, c in sheet._cells.items() if c.value is None and c.data_type == "n"}
    if not empty:
        return
    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        (formulas := book[sheet.title]).reset_dimensions()
        for cell in (cell for row in formulas.iter_rows() for cell in row):
            if cell.data_type == "f" and (cell.row, cell.column) in empty:
                raise ValueError(
                    f"the formula in {cell.coordinate} has not been computed. Open the file in a "
                    "spreadsheet and save it"
                )
