"""Writing the rows that a model has drawn, for `probgen sample` and `probgen impute`."""

from pathlib import Path
from typing import Any

import click
lazy import torch

from probgen.cli import shared
lazy from probgen.api.base import Family
lazy from probgen.cli import datafiles
lazy from probgen.data.pictures import as_bytes


def check_format(model: Family, out: Path, shape: tuple[int, ...], *, text: bool = False) -> None:
    """Raise ValueError unless the format of `out` can hold this model's rows, in this shape."""
    columns = shared.typed_columns(model)
    text = text or any(c.unit or any(isinstance(v, str) for v in c.labels) for c in columns)
    datafiles.check_output(out, shape, numbers=not text)


def write(model: Family, out: Path, rows: Any) -> None:
    likelihood = model.schema.likelihood
    rows = rows.cpu().numpy() if isinstance(rows, torch.Tensor) else rows
    if out.suffix.lower() in (".png", ""):
        rows = as_bytes(rows, likelihood)
    elif likelihood.support.is_discrete and not hasattr(rows, "columns"):
        rows = rows.astype(int)
    elif likelihood.support.is_discrete:
        rows = rows.astype({name: int for name in model.schema.columns or () if name in rows})
    datafiles.write(out, rows)
    click.echo(f"Wrote {len(rows)} rows to {out}.")
