"""The data files of the command line, in and out."""

import csv
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pandas as pd
lazy import pyarrow.parquet
lazy from bs4 import UnicodeDammit
lazy from openpyxl.utils.exceptions import IllegalCharacterError

from probgen.cli import cells, images, sheets
from probgen.cli.sheets import Hints
from probgen.data import dtypes
from probgen.data.pictures import tiled
from probgen.storage import files

TEXT = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
TABLES = (*TEXT, ".xlsx", ".parquet")
ARRAYS = (".npy", ".npz")
SUFFIXES = (*TABLES, *ARRAYS, ".png")
# Of the bytes in a file, once it is unpacked. A .npy file has no limit: it is never read whole.
MAX_BYTES = {".xlsx": 1 << 31, ".npz": 1 << 33, **dict.fromkeys(TEXT, 1 << 32)}
MAX_CELLS = 1 << 30  # In a Parquet file.
EXCEL_ROWS = (1 << 20) - 1

Rows = np.ndarray | pd.DataFrame


class Contents(NamedTuple):
    rows: Rows
    notes: list[str]  # What was tidied, for the user to know.
    positions: np.ndarray | None = None  # Each row's index in the file, counting empty rows too.


def read(path: Path, hints: Hints) -> Contents:
    """Read a file or a folder of images, or raise ValueError saying what is wrong with it."""
    suffix, notes = path.suffix.lower(), list[str]()
    if not path.is_dir() and suffix not in (*TABLES, *ARRAYS):
        kinds = ", ".join((*TABLES, *ARRAYS))
        raise ValueError(f"{path} must be a folder of images, or end in {kinds}. Save it as one.")
    try:
        rows = images.read_folder(path) if path.is_dir() else _read_file(path, suffix, hints, notes)
    except MemoryError:
        raise
    except Exception as error:  # Each library raises its own kinds for a malformed file.
        reason = " ".join(str(error).split()).rstrip(".") or "it is damaged"
        raise ValueError(f"Cannot read {path}: {reason}.") from None
    counted = isinstance(rows, pd.DataFrame) and suffix != ".parquet"
    return Contents(rows, notes, rows.index.to_numpy() if counted else None)  # type: ignore[union-attr]


def _read_file(path: Path, suffix: str, hints: Hints, notes: list[str]) -> Rows:
    size = path.stat().st_size
    if suffix in (".xlsx", ".npz"):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES.get(suffix, size):
        raise ValueError(f"it exceeds the limit of {MAX_BYTES[suffix] >> 30} GiB. Use a .npy file")
    if suffix == ".npy":
        return np.lib.format.open_memmap(path, mode="r")
    if suffix == ".npz":
        with np.load(path) as arrays:
            if len(arrays) != 1:
                raise ValueError(f"it holds the arrays {list(arrays)}. Save the data by itself")
            return next(iter(arrays.values()))
    if suffix == ".parquet":
        metadata = pyarrow.parquet.read_metadata(path)
        if metadata.num_rows * metadata.num_columns > MAX_CELLS:
            raise ValueError(f"it exceeds the limit of {MAX_CELLS} cells. Use a .npy file")
        frame = pd.read_parquet(path)
        labelled = frame.index.name or not isinstance(frame.index, pd.RangeIndex)
        return frame.reset_index(allow_duplicates=True) if hints.keep_extra and labelled else frame
    if suffix == ".xlsx":
        with pd.ExcelFile(path, engine="openpyxl") as book:
            options: dict[str, Any] = {"header": None, "dtype": object, "keep_default_na": False}
            visible = [sheet.title for sheet in book.book if sheet.sheet_state == "visible"]
            frames: Any = pd.read_excel(book, visible, **options)
        name = max(frames, key=lambda name: frames[name].size)
        if len(frames) > 1:
            notes.append(f"Read only the largest sheet, {name!r}.")
        return sheets.read_sheet(frames[name], hints, notes)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    return sheets.read_text(text or "", hints, notes)


def check_output(path: Path, shape: tuple[int, ...], *, numbers: bool) -> None:
    """Raise ValueError unless a file of this kind can hold rows of this shape, (N, ...)."""
    suffix, picture = path.suffix.lower(), len(shape) == 4 and shape[1] in (1, 3)
    suffixes = [*(TABLES if len(shape) == 2 else ()), *(ARRAYS if numbers else ())]
    if suffix not in suffixes + [".png", ""] * picture:
        others = ", .png for a grid, or nothing for a folder" * picture
        raise ValueError(f"{path} cannot hold these rows. End it in {', '.join(suffixes)}{others}.")
    if suffix == ".xlsx" and shape[0] > EXCEL_ROWS:
        raise ValueError(f"A sheet holds {EXCEL_ROWS} rows. Write a .csv or a .parquet file.")
    if not suffix and path.exists():
        raise ValueError(f"{path} exists already. Name a new folder.")


def write(path: Path, rows: Rows) -> None:
    """Write rows atomically. Images are bytes. A table with no names gets x0, x1, ..."""
    suffix = path.suffix.lower()
    if not suffix:
        return images.write_folder(path, np.asarray(rows))
    with files.replacing(path) as file:
        if suffix == ".png":
            images.picture(tiled(np.asarray(rows), fill=128)).save(file, "PNG")
        elif suffix in ARRAYS:
            array = (
                rows.to_numpy(float, na_value=np.nan) if isinstance(rows, pd.DataFrame) else rows
            )
            np.save(file, array) if suffix == ".npy" else np.savez_compressed(file, x=array)
        else:
            named = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows).add_prefix("x")
            _write_table(file, suffix, named.rename(columns=str))


def _ordinary(values: pd.Series) -> pd.Series:
    """Return a column in a dtype that every format takes. Intervals and such become text."""
    values = dtypes.unwrapped(values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.rename_categories(dtypes.plain)
    return values.astype("string") if isinstance(values.dtype, pd.IntervalDtype) else values


def _write_table(file: BinaryIO, suffix: str, frame: pd.DataFrame) -> None:
    frame = pd.DataFrame({name: _ordinary(values) for name, values in frame.items()})
    if suffix == ".parquet":
        mixed = (name for name, v in frame.items() if "mixed" in pd.api.types.infer_dtype(v))
        return frame.astype(dict.fromkeys(mixed, "string")).to_parquet(file, index=False)
    if suffix in TEXT:
        frame = frame.apply(lambda v: v if v.dtype.kind in "biufM" else v.map(cells.escaped))
        names = list(map(cells.escaped, frame.columns))
        # With quotes round all text, a spreadsheet that splits on semicolons finds no formula.
        risky = any(
            v.astype(str).str.contains("[;\t]").any()
            for _, v in frame.items()
            if v.dtype.kind == "O"
        )
        quoting: Any = (
            csv.QUOTE_NONNUMERIC if risky or any(";" in n for n in names) else csv.QUOTE_MINIMAL
        )
        return frame.to_csv(file, sep=TEXT[suffix], index=False, header=names, quoting=quoting)

    def exceeds_excel(values: pd.Series) -> bool:
        """A sheet has no time zones, and keeps 15 digits."""
        long = values.dtype.kind in "iu" and bool((values.abs() >= 10**15).any())
        return long or hasattr(values.dtype, "tz")

    frame = frame.apply(lambda v: v.astype("string") if exceeds_excel(v) else v)
    try:
        with pd.ExcelWriter(file, engine="openpyxl") as writer:
            frame.to_excel(writer, index=False)
            for cell in (cell for row in writer.book.active.iter_rows() for cell in row):
                if cell.data_type in ("f", "e"):  # Text taken for a formula or an error.
                    cell.data_type = "s"
    except IllegalCharacterError:
        raise ValueError("A label holds a control character. Write a .csv file instead.") from None
