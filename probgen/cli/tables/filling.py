"""Putting draws into the gaps of a file's own cells. No other cell changes."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from probgen.cli.tables import parquet
from probgen.cli.tables.source import Source
from probgen.data.parsing import key


def completed(
    source: Source, rows: pd.DataFrame, completions: Sequence[pd.DataFrame], form: str | None
) -> Any:
    """Return the completions of the rows, one below the other, for a file of this form.

    Args:
        form: "text", "sheet" or "parquet", or None for an array.
    """
    name = ".draw"
    while name in source.cells:
        name = f".{name}"
    completions = [frame.set_axis(rows.index) for frame in completions]
    if form is None:
        return pd.concat(frame.reindex(source.cells.index) for frame in completions)
    if source.arrow is not None and form == "parquet":
        tables = [parquet.filled(source.arrow, rows, frame) for frame in completions]
        return tables[0] if len(tables) == 1 else parquet.stacked(tables, name)
    frames = [_filled(source, rows, frame, form) for frame in completions]
    if len(frames) == 1:
        return frames[0]
    for draw, frame in enumerate(frames):
        labelled = frame.columns[0] == ""  # Row labels are known by coming first.
        numbers = pd.Series(draw, rows.index, "Int64").reindex(frame.index)
        frame.insert(int(labelled), name, numbers)
    return pd.concat(frames, ignore_index=True)


def _filled(source: Source, rows: pd.DataFrame, full: pd.DataFrame, form: str) -> pd.DataFrame:
    columns = dict(source.cells.items())
    for name in rows:
        values, given = full[name], source.cells[name]
        # Only text has a notation to keep: a typed file gets the values that it stood for.
        retyped = form == "parquet" or (form == "sheet") != (given.dtype == object)
        if source.arrow is not None or (retyped and rows[name].dtype.kind in "biuf"):
            whole = values.dtype.kind in "biu" and len(values) < len(given)
            columns[name] = (values.convert_dtypes() if whole else values).reindex(given.index)
        elif len(drawn := values[rows[name].isna()].dropna()):
            written = _as_written(drawn, given[rows[name].dropna().index], source)
            cells = given.astype(object)
            cells.loc[drawn.index] = pd.Series(written, drawn.index, object)
            columns[name] = cells
    return pd.DataFrame(columns)


def _as_written(drawn: pd.Series, given: pd.Series, source: Source) -> list[Any]:
    if not all(isinstance(cell, str) for cell in given.iloc[:1000]) or given.empty:
        return drawn.tolist()
    if numerals := source.numerals.get(str(given.name)):
        return numerals.write(drawn)
    counts = given.astype(str).str.strip().value_counts()
    spellings = {key(label): label for label in counts.index[::-1]}
    return [v if v in counts else spellings.get(key(v), str(v)) for v in drawn.tolist()]
