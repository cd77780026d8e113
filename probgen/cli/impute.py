"""`probgen impute`."""

from pathlib import Path
from typing import Any

import click
lazy import pandas as pd

from probgen.cli import output, shards, shared
lazy from probgen.cli import datafiles
lazy from probgen.cli.tables import filling

PASSES = 1000  # Of a row through the networks, roughly, for the choice of a device.


@click.command()
@shared.model_argument
@click.argument("data", type=shared.DATA)
@click.option("--out", required=True, type=shared.OUTPUT, help="The completed data, as for sample.")
@click.option(
    "--draws",
    type=shared.COUNT,
    default=1,
    show_default=True,
    help="How many completions, one below the other. A table numbers them in a column .draw.",
)
@shared.force_option
@shared.reading_options
@shared.running_options
def impute(
    model_file: Path,
    data: Path,
    out: Path,
    draws: int,
    force: bool,
    device: str | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Fill the missing cells of DATA with draws given the rest of their row."""
    shared.check_output(out, model_file, data, force=force)
    model = shared.load(model_file, device)
    rows, _, source = shared.read(data, model=model, **reading)
    if (
        source
        and isinstance(rows, pd.DataFrame)
        and not datafiles.form_of(out)
        and model.schema.columns
    ):
        rows = rows.drop(columns=source.unused(shared.hints_of(model)["names"]), errors="ignore")
    text = isinstance(rows, pd.DataFrame) and any(kind.kind not in "biuf" for kind in rows.dtypes)
    output.check_format(model, out, (draws * len(rows), *model.shape), text=text)
    context = shared.context_in(model, rows)
    shared.place(model, device, len(rows) * PASSES)

    def work(shard: slice, seed: int | None) -> Any:
        x, given = shards.take(rows, shard), shards.take(context, shard)
        return shards.on_cpu(model.impute(x, given, draws=draws, seed=seed))

    by_shard = shards.map_shards(len(rows), seed, work)
    completions = [shards.concat(results) for results in zip(*by_shard, strict=True)]
    if source is not None and isinstance(rows, pd.DataFrame):
        table = filling.completed(source, rows, completions, datafiles.form_of(out))
        datafiles.write(out, table, like=source)
        click.echo(f"Wrote {len(table)} rows to {out}.")
    else:
        output.write(
            model, out, model.schema.write(shards.concat(completions).reshape(-1, *model.shape))
        )
