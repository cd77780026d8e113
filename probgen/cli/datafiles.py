"""The data files of the command line: `.npy`, and CSV of numbers."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from probgen.algorithms import files

SUFFIXES = (".csv", ".npy")
# A spreadsheet would run a header that starts like a formula. An apostrophe keeps it text.
_FORMULA = r"'*[=+\-@\t\r]"


def check_suffix(path: Path) -> str:
    """Return the file's kind, or raise ValueError if it is none of ours."""
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path} must be a .csv or a .npy file. Save it, or name it, as one.")
    return suffix


class Table(NamedTuple):
    """What a file holds."""

    rows: np.ndarray | pd.DataFrame  # A DataFrame if the columns have names.
    places: np.ndarray | None = None  # Where each row stood, counting rows of empty cells too.


def read(path: Path, header: bool | None, decimal: str | None, known: Sequence[Any] = ()) -> Table:
    """Read a file. A first line that holds all of the `known` names is a header."""
    if check_suffix(path) == ".npy":
        try:
            return Table(np.lib.format.open_memmap(path, mode="r"))
        except (ValueError, EOFError, SyntaxError) as error:
            raise ValueError(
                f"{path} is damaged, or is no array of numbers ({error}). Write it with numpy.save."
            ) from None
    try:
        return _read_csv(path, header, decimal, known)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.") from None
    except (pd.errors.ParserError, pd.errors.EmptyDataError, csv.Error) as error:
        raise ValueError(
            f"{path} is not a table ({str(error).strip()}). It needs rows of numbers, all of one "
            "length, under at most one line of column names."
        ) from None


def write(path: Path, rows: np.ndarray, columns: Sequence[str | int] | None) -> None:
    """Write rows atomically. A CSV always has a header: x0, x1, ... if there are no names."""
    with files.replacing(path) as file:
        if check_suffix(path) == ".npy":
            np.save(file, rows)
            return
        columns = columns or [f"x{i}" for i in range(rows.shape[1])]
        names = [re.sub(f"^(?={_FORMULA})", "'", str(name)) for name in columns]
        pd.DataFrame(rows).to_csv(file, index=False, header=names)


def _read_csv(path: Path, header: bool | None, decimal: str | None, known: Sequence[Any]) -> Table:
    with path.open(encoding="utf-8-sig") as file:
        start = file.read(1 << 20)
    unquoted = re.sub(r'"[^"]*"', "", start.lstrip()).partition("\n")[0]
    separator = next((mark for mark in "\t;" if mark in unquoted), ",")
    options: dict[str, Any] = {"sep": separator, "header": None, "skipinitialspace": True}
    first = pd.read_csv(path, nrows=1, dtype=str, keep_default_na=False, **options).iloc[0]
    options["decimal"] = decimal or _decimal_mark(
        start.lstrip().partition("\n")[2], separator, path
    )
    # numpy.savetxt starts its header with "# ".
    names = [re.sub(f"^'(?={_FORMULA})", "", name.strip()) for name in first]
    if names[0] not in known:
        names[0] = names[0].removeprefix("# ")
    if header is None and known and {str(name) for name in known} <= set(names):
        header = True
    if header is None:
        header = _is_header(names, pd.read_csv(path, nrows=100, **options), path)

    skipped = len(re.match(r"(?:[ \t]*\n)*", start)[0].splitlines()) + header  # type: ignore[index]
    frame = pd.read_csv(path, skiprows=skipped, **options)
    if frame.shape[1] != len(names):
        raise pd.errors.ParserError(f"{len(names)} names stand over {frame.shape[1]} columns")
    if header:
        frame.columns = pd.Index(names)
        # Unnamed columns that spreadsheets and data frames add: empty ones, and row labels.
        extra = [
            name == "" and (i == 0 or frame.iloc[:, i].isna().all()) for i, name in enumerate(names)
        ]
        frame = frame.loc[:, ~np.array(extra)]
    if frame.shape[1] > 1:
        frame = frame.dropna(how="all")
    _check_numbers(frame, path, options["decimal"])
    return Table(frame if header else frame.to_numpy(float), frame.index.to_numpy())


def _decimal_mark(body: str, separator: str, path: Path) -> str:
    """Return the mark that the numbers use, unless it could as well separate thousands."""
    if separator == ",":
        return "."
    mark = "," if re.search(r"\d,\d", body) else "."
    marked = re.findall(rf"\d*[{mark}]\d+", body.rpartition("\n")[0] or body)
    thousands = marked and all(re.fullmatch(r"[1-9]\d{0,2}.\d{3}", number) for number in marked)
    if thousands and (mark, separator) != (".", "\t"):
        raise ValueError(
            f"In {path}, the mark in {marked[0]} may be a decimal mark or separate thousands. Pass "
            f"--decimal {mark} if it is the first, and otherwise save the numbers without it."
        )
    return mark


def _is_header(cells: list[str], top: pd.DataFrame, path: Path) -> bool:
    """Names are text, or the 0, 1, 2, ... that a DataFrame without names is saved with."""
    named = [cell for cell in cells if cell not in ("", "NA")]
    if named == [str(i) for i in range(len(named))]:
        if cells[0] == "" or any(kind.kind == "f" for kind in top.dtypes):
            return True
        raise ValueError(
            f"The first line of {path} counts 0, 1, ..., so it may be column names or a row of "
            "data. Say which, with --header or --no-header."
        )
    try:
        [float(cell.replace(",", ".")) for cell in named]
    except ValueError:
        return True
    if cells[0] == "":
        raise ValueError(
            f"The first line of {path} starts with an empty cell. If it names the columns, pass "
            "--header; if it is a row of data, fill the gap."
        )
    return False


def _check_numbers(frame: pd.DataFrame, path: Path, decimal: str) -> None:
    for name, column in frame.items():
        if column.dtype.kind in "biuf":
            continue
        text = column.dropna().astype(str)
        numbers = pd.to_numeric(text.str.replace(decimal, "."), errors="coerce")
        odd = text[numbers.isna() | (text.str.contains(".", regex=False) & (decimal == ","))]
        found = f"{odd.iloc[0]!r} in row {odd.index[0]} (counting from 0)" if len(odd) else "text"
        raise ValueError(
            f"Column {name!r} of {path} holds {found}, which is not a plain number. Remove the "
            "column, or write its values as numbers with no units or thousands marks, separated by "
            "commas, semicolons or tabs."
        )
