"""Parquet files and folders, in and out. A table that was read keeps its schema."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
lazy import pyarrow.dataset
lazy import pyarrow.parquet

from probgen.cli.tables.source import Source, check_width
from probgen.data import dtypes

MAX_CELLS = 1 << 30


def read(path: Path) -> tuple[Source, pd.DataFrame]:
    """Return the file's table, and its rows without their labels."""
    dataset = pyarrow.dataset.dataset(path, format="parquet", partitioning="hive")
    check_width(len(dataset.schema))
    if dataset.count_rows() * len(dataset.schema) > MAX_CELLS:
        raise ValueError(f"it exceeds the limit of {MAX_CELLS} cells. Use a .npy file")
    table = dataset.to_table()
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError("two of its columns have one name. Give each its own")
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    if (
        index
        and isinstance(run := index[0], dict)
        and (run["name"] or run["start"] or run["step"] != 1)
    ):
        # pandas keeps evenly spaced labels in the metadata, which only fits this many rows.
        labels = pd.RangeIndex(run["start"], run["stop"], run["step"], name=run["name"] or "")
    else:
        labels = pd.RangeIndex(0)
    frame = table.to_pandas()
    labelled = [name for name in index if name in table.column_names]
    rows = frame.reset_index(drop=True)
    rows.columns = [name for name in table.column_names if name not in labelled]
    for name in rows:  # pandas makes floats of integers that have gaps, within lists too.
        kind, exact = table[name].type, pd.Series(pd.arrays.ArrowExtensionArray(table[name]))
        if pa.types.is_nested(kind):
            rows[name] = exact
        elif pa.types.is_integer(kind) and table[name].null_count:
            rows[name] = dtypes.unwrapped(exact)
    cells = rows.copy(deep=False)
    for name in reversed(labelled):
        cells.insert(0, name, pd.arrays.ArrowExtensionArray(table[name]))
    if len(labels) == len(cells) and labels.name not in cells:
        cells.insert(0, labels.name, labels)
    return Source(cells, arrow=table), rows


def write(file: BinaryIO, table: Any) -> None:
    if isinstance(table, pd.DataFrame):
        mixed = (
            name
            for name, values in table.items()
            if "mixed" in pd.api.types.infer_dtype(values)
            and values.map(pd.api.types.is_scalar).all()
        )
        table = pa.Table.from_pandas(
            table.astype(dict.fromkeys(mixed, "string")), preserve_index=False
        )
        if any(map(pa.types.is_nested, table.schema.types)):  # pandas cannot read its note on them.
            table = table.replace_schema_metadata()
    pyarrow.parquet.write_table(table, file)


def filled(table: Any, rows: pd.DataFrame, completed: pd.DataFrame) -> Any:
    """Return the table with the cells that `rows` lacks taken from `completed`."""
    for name in rows:
        gaps = (rows[name].isna() & completed[name].notna()).to_numpy()
        if not gaps.any():
            continue
        field, given = table.schema.field(name), table[name]
        if pa.types.is_null(field.type):  # Which can hold no value.
            column = pa.array(completed[name])
            field = field.with_type(column.type)
        else:
            both = pa.chunked_array([*given.chunks, _cast(completed[name][gaps], field)])
            column = both.take(np.where(gaps, len(gaps) + gaps.cumsum() - 1, np.arange(len(gaps))))
        table = table.set_column(table.column_names.index(name), field, column)
    return table


def stacked(tables: Sequence[Any], name: str) -> Any:
    """Return tables one below the other, numbered in a first column."""
    draws = np.repeat(np.arange(len(tables)), len(tables[0]))
    return pa.concat_tables(tables).add_column(0, name, pa.array(draws))


def _cast(drawn: pd.Series, field: Any) -> Any:
    kind, coded = field.type, pa.types.is_dictionary(field.type)
    try:
        values = dtypes.wrapped(drawn, pd.ArrowDtype(kind.value_type if coded else kind))
        array = pa.table({"": values})[0].combine_chunks()
        return (array.dictionary_encode() if coded else array).cast(kind)
    except pa.ArrowException, TypeError:
        raise ValueError(
            f"The column {field.name!r} is of type {kind}, which cannot hold draws such as "
            f"{drawn.iloc[0]}. Give it the type it had in training, or write a .csv file."
        ) from None
