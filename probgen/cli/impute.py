"""`probgen impute`."""

from pathlib import Path
from typing import Any

import click
lazy import pandas as pd

from probgen.cli import output, shards, shared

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
@shared.reading_options
@shared.running_options
def impute(
    model_file: Path,
    data: Path,
    out: Path,
    draws: int,
    device: str | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Fill the missing cells of DATA with draws given the rest of their row."""
    shared.check_output(out, model_file, data)
    model = shared.load(model_file, device)
    rows, _, positions = shared.read(data, model=model, keep_extra=True, **reading)
    text = isinstance(rows, pd.DataFrame) and any(kind.kind not in "biuf" for kind in rows.dtypes)
    output.check_format(model, out, (draws * len(rows), *model.shape), text=text)
    context = shared.context_in(model, rows)
    shared.place(model, device, len(rows) * PASSES)

    def work(shard: slice, seed: int | None) -> Any:
        x, given = shards.take(rows, shard), shards.take(context, shard)
        return shards.on_cpu(model.impute(x, given, draws=draws, seed=seed))

    by_shard = shards.map_shards(len(rows), seed, work)
    completions = [shards.concat(results) for results in zip(*by_shard, strict=True)]
    if isinstance(rows, pd.DataFrame):
        # Empty rows keep their positions.
        if positions is not None and len(positions) <= positions[-1]:
            completions = [
                frame.convert_dtypes().set_axis(positions).reindex(range(positions[-1] + 1))
                for frame in completions
            ]
        numbered: Any = pd.concat(completions, keys=range(draws), names=[".draw"]).reset_index(0)
        output.write(model, out, numbered if draws > 1 else completions[0])
    else:
        output.write(
            model, out, model.schema.write(shards.concat(completions).reshape(-1, *model.shape))
        )
