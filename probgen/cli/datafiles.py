"""The data files of the command line, in and out."""

import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from probgen.cli import images
from probgen.cli.tables import columns, layout, parquet, sheet, text
from probgen.cli.tables.source import Hints, Source
from probgen.data import dtypes
from probgen.data.pictures import tiled
from probgen.storage import files

TEXT = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
TABLES = (*TEXT, ".xlsx", ".parquet")
ARRAYS = (".npy", ".npz")
SUFFIXES = (*TABLES, *ARRAYS, ".png")
# Of the bytes in a file, once it is unpacked. A .npy file has no limit: it is never read whole.
MAX_BYTES = {".xlsx": 1 << 31, ".npz": 1 << 33, **dict.fromkeys(TEXT, 1 << 32)}

Rows = np.ndarray | pd.DataFrame


class Contents(NamedTuple):
    rows: Rows
    notes: list[str]  # What was tidied, for the user to know.
    source: Source | None = None  # Of a table. The index of `rows` holds positions in its cells.


def read(path: Path, hints: Hints) -> Contents:
    """Read a file or a folder of images, or raise ValueError saying what is wrong with it."""
    suffix, notes = path.suffix.lower(), list[str]()
    if not path.is_dir() and suffix not in (*TABLES, *ARRAYS):
        kinds = ", ".join((*TABLES, *ARRAYS))
        raise ValueError(f"{path} must be a folder of images, or end in {kinds}. Save it as one.")
    try:
        if suffix == ".parquet" or (path.is_dir() and any(path.rglob("*.parquet"))):
            source, rows = parquet.read(path)
            return Contents(rows, notes, source)
        if path.is_dir():
            return Contents(images.read_folder(path), notes)
        return _read_file(path, suffix, hints, notes)
    except MemoryError:
        raise
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"Cannot read {path}: line {line} is not {error.encoding}. Pass another --encoding."
        ) from None
    except Exception as error:  # Each library raises its own kinds for a malformed file.
        reason = " ".join(str(error).split()).rstrip(".") or "it is damaged"
        raise ValueError(f"Cannot read {path}: {reason}.") from None


def _read_file(path: Path, suffix: str, hints: Hints, notes: list[str]) -> Contents:
    size = path.stat().st_size
    if suffix in (".xlsx", ".npz"):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_BYTES.get(suffix, size):
        raise ValueError(f"it exceeds the limit of {MAX_BYTES[suffix] >> 30} GiB. Use a .npy file")
    if suffix == ".npy":
        return Contents(np.lib.format.open_memmap(path, mode="r"), notes)
    if suffix == ".npz":
        with np.load(path) as arrays:
            if len(arrays) != 1:
                raise ValueError(f"it holds the arrays {list(arrays)}. Save the data by itself")
            return Contents(next(iter(arrays.values())), notes)
    if suffix == ".xlsx":
        source = sheet.read(path, hints, notes)
    else:
        source = text.read(path.read_bytes(), hints, notes)
    layout.check_rows(source, hints)
    return Contents(columns.typed(source, hints, notes), notes, source)


def form_of(path: Path) -> str | None:
    """Return "text", "sheet" or "parquet" for a table file."""
    forms = {".xlsx": "sheet", ".parquet": "parquet", **dict.fromkeys(TEXT, "text")}
    return forms.get(path.suffix.lower())


def check_output(path: Path, shape: tuple[int, ...], *, numbers: bool) -> None:
    """Raise ValueError unless a file of this kind can hold rows of this shape, (N, ...)."""
    suffix, picture = path.suffix.lower(), len(shape) == 4 and shape[1] in (1, 3)
    suffixes = [*(TABLES if len(shape) == 2 else ()), *(ARRAYS if numbers else ())]
    if suffix not in suffixes + [".png", ""] * picture:
        others = ", .png for a grid, or nothing for a folder" * picture
        raise ValueError(f"{path} cannot hold these rows. End it in {', '.join(suffixes)}{others}.")
    if suffix == ".xlsx" and shape[0] > sheet.MAX_ROWS:
        raise ValueError(f"A sheet holds {sheet.MAX_ROWS} rows. Write a .csv or a .parquet file.")
    if not suffix and path.exists():
        raise ValueError(f"{path} exists already. Name a new folder.")


def write(path: Path, rows: Any, like: Source | None = None) -> None:
    """Write rows atomically. Images are bytes. A table with no names gets x0, x1, ...

    Args:
        like: The file whose separator or number formats the table keeps.
    """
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
        elif suffix == ".parquet":
            parquet.write(file, rows if isinstance(rows, pa.Table) else _table(rows, nests=True))
        elif suffix == ".xlsx":
            sheet.write(file, _table(rows), like.formats if like else {})
        else:
            # A .tsv says what its separator is. The others are saved with any.
            own = like and like.separator and suffix != ".tsv" and like.separator in ",;|"
            text.write(file, _table(rows), str(like.separator) if like and own else TEXT[suffix])


def _table(rows: Rows, *, nests: bool = False) -> pd.DataFrame:
    named = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(rows).add_prefix("x")
    return pd.DataFrame({str(name): _ordinary(values, nests) for name, values in named.items()})


def _ordinary(values: pd.Series, nests: bool) -> pd.Series:
    """Return a column in a dtype that every format takes. Intervals and such become text.

    Args:
        nests: Whether the format holds lists and structs, which otherwise become JSON.
    """
    if isinstance(values.dtype, pd.ArrowDtype) and pa.types.is_nested(values.dtype.pyarrow_dtype):
        if nests:
            return values
        cells = pa.array(values).to_pylist()
        text = [v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in cells]
        return pd.Series(text, values.index, "str")
    values = dtypes.unwrapped(values)
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.rename_categories(dtypes.plain)
    return values.astype("string") if isinstance(values.dtype, pd.IntervalDtype) else values
