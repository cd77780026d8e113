"""The options and checks that the commands share."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

lazy import probgen
lazy from probgen.api.base import Family
lazy from probgen.cli import datafiles
lazy from probgen.cli.datafiles import Contents
lazy from probgen.cli.tables.source import Source
lazy from probgen.data.columns import Column
lazy from probgen.data.parsing import BadDate, key
lazy from probgen.runtime.devices import choose_device
lazy from probgen.runtime.distributed import join
lazy from probgen.storage.files import check_writable

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DATA = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(path_type=Path)
COUNT = click.IntRange(1, 1 << 31)


def _options(*options: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def add(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def _separator(_context: Any, _option: Any, text: str | None) -> str | None:
    text = "\t" if text in ("tab", r"\t") else text
    if text is not None and (len(text) != 1 or text in '"\r\n'):
        raise click.BadParameter("it must be one character other than a quote, or the word tab.")
    return text


model_argument = click.argument("model_file", metavar="MODEL", type=FILE)
running_options = _options(
    click.option("--device", help="Such as cpu or cuda. [default: cuda, where that is quicker]"),
    click.option("--seed", type=int, help="Makes the result repeat exactly."),
)
reading_options = _options(
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a table's first line names its columns, where that is in doubt.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, where it is in doubt."
    ),
    click.option("--sep", callback=_separator, help="What separates cells: a character, or tab."),
    click.option("--skip", type=click.IntRange(0), help="How many lines stand above the table."),
    click.option("--encoding", help="Of a text file, such as cp1250 or shift_jis."),
    click.option("--na", multiple=True, metavar="TEXT", help="Marks a gap, such as -99."),
)
READING = ("header", "decimal", "sep", "skip", "encoding", "na")
force_option = click.option("--force", is_flag=True, help="Replace --out if it exists.")


def pairs(option: str, given: Iterable[str]) -> dict[str, str]:
    """Split the values of an option that reads COLUMN=VALUE."""
    values = {}
    for text in given:
        split = text.find("=", 1)
        if split < 0:
            raise ValueError(f"{option} takes a column's name, an = and a value, got {text!r}.")
        values[text[:split]] = text[split + 1 :]
    return values


def check_output(out: Path, *inputs: Path | None, force: bool) -> None:
    """Refuse before any work is done an output that cannot be written, or would lose a file."""
    if not join().is_rank_zero:
        return
    check_writable(out)
    for path in filter(None, inputs):
        if out.exists() and out.samefile(path):
            raise ValueError(f"{out} is also an input, and would be lost. Choose another --out.")
        if out.suffix.lower() in (".png", "") and path.resolve() in out.resolve().parents:
            raise ValueError(f"{out} would be among the images in {path}. Choose another --out.")
        if out.exists() and path.resolve() in out.resolve().parents:
            raise ValueError(f"{out} is part of the input {path}. Choose another --out.")
    if out.is_file() and not force:
        raise ValueError(
            f"{out} exists already. Pass --force to replace it, or choose another --out."
        )


def typed_columns(model: Family) -> list[Column]:
    """Return the columns that have types, the given ones too."""
    return [
        c for table in (model.schema.table, model.contexts.table) if table for c in table.columns
    ]


def hints_of(model: Family) -> dict[str, Any]:
    """Return what a model says about the files that are meant for it."""
    worded = [c for c in typed_columns(model) if str in map(type, c.labels)]
    return {
        "names": [str(n) for part in (model.schema, model.contexts) for n in part.columns or ()],
        "labels": frozenset(str(label) for c in worded for label in c.labels),
        "verbatim": frozenset(key(c.name) for c in worded),
    }


def read(path: Path, model: Family | None = None, **hints: Any) -> Contents:
    """Read a data file, with hints from the model that it is for, and report what was read."""
    if model is not None:
        hints |= hints_of(model)
    contents = datafiles.read(path, datafiles.Hints(**hints))
    if contents.source is not None and contents.source.lines is not None:
        click.get_current_context().with_resource(_with_lines(path, contents.source))
    if join().is_rank_zero:
        n, *shape = contents.rows.shape or (0,)
        what = (
            f"{shape[0]} column{'s' * (shape[0] != 1)}"
            if len(shape) == 1
            else f"shape {tuple(shape)}"
        )
        report = f"Read {path}: {n} row{'s' * (n != 1)} of {what}."
        click.echo("\n".join([report, *contents.notes]), err=True)
    return contents


@contextmanager
def _with_lines(path: Path, source: Source) -> Iterator[None]:
    """Say where in the file a date stands that the rest of the command refuses."""
    try:
        yield
    except BadDate as bad:
        cells = source.cells[bad.column].astype(str).str.strip()
        line = source.lines[(cells == bad.text).argmax()]
        raise ValueError(f"Line {line} of {path}: {bad}") from None


def load(path: Path, device: str | None) -> Family:
    model = probgen.load(path, device=device or "cpu")
    if model.contexts.width and not model.contexts.columns:
        raise ValueError(
            f"{path} is conditional on values that have no column names. Use it from Python, where "
            "calls take context=."
        )
    return model


def place(model: Family, device: str | None, passes: float) -> None:
    """Unless a device was named, move to CUDA if it pays for this many passes of the networks."""
    model.to(choose_device(model, device, passes))


def context_in(model: Family, rows: Any) -> Any:
    """Return the rows as the context of a conditional model, which takes its columns by name."""
    if model.contexts.width and not hasattr(rows, "columns"):
        raise ValueError(f"This model needs a table with the columns {model.contexts.columns}.")
    return rows if model.contexts.width else None
