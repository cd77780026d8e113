"""`probgen sample`."""

from pathlib import Path
from typing import Any

import click
lazy import numpy as np
lazy import pandas as pd

from probgen.cli import output, shards, shared
lazy from probgen.api.base import Family
lazy from probgen.cli.tables.columns import typed
lazy from probgen.cli.tables.source import Hints, Source
lazy from probgen.data.arrays import select

PASSES = 100  # Of a row through the networks, roughly, for the choice of a device.


@click.command()
@shared.model_argument
@click.option("-n", "count", type=shared.COUNT, help="How many rows. [default: 1000]")
@click.option(
    "--out",
    required=True,
    type=shared.OUTPUT,
    help="A .csv, .tsv, .xlsx, .parquet, .npy or .npz file; for images also .png, or a new folder.",
)
@click.option("--given", multiple=True, metavar="COLUMN=VALUE", help="For a conditional model.")
@click.option("--given-in", type=shared.FILE, help="Or a table of them: a row is drawn for each.")
@shared.force_option
@shared.reading_options
@shared.running_options
def sample(
    model_file: Path,
    count: int | None,
    out: Path,
    given: tuple[str, ...],
    given_in: Path | None,
    force: bool,
    device: str | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Draw rows from MODEL."""
    shared.check_output(out, model_file, given_in, force=force)
    model = shared.load(model_file, device)
    context = _given(model, given, given_in, reading)
    count = count or (1000 if given_in is None else len(context))
    output.check_format(model, out, (count, *model.shape))
    if context is not None:
        context = context.iloc[np.arange(count) % len(context)].reset_index(drop=True)
    shared.place(model, device, count * min(model.depth, PASSES))

    def draw(shard: slice, seed: int | None) -> Any:
        return shards.on_cpu(
            model.sample(shard.stop - shard.start, shards.take(context, shard), seed=seed)
        )

    drawn = shards.concat(shards.map_shards(count, seed, draw))
    output.write(
        model, out, drawn if context is None else pd.concat([context, pd.DataFrame(drawn)], axis=1)
    )


def _given(model: Family, given: tuple[str, ...], path: Path | None, reading: Any) -> Any:
    """Return the given columns of a conditional model as a DataFrame."""
    names = model.contexts.columns if model.contexts.width else None
    if not names:
        if given or path:
            raise ValueError("This model is not conditional. Fit one with --given COLUMN.")
        return None
    if bool(given) == bool(path):
        raise ValueError(
            f'This model is conditional on {names}. Pass --given "{names[0]}=VALUE" for each, or '
            "else --given-in FILE."
        )
    if path is not None:
        frame = shared.context_in(model, shared.read(path, model=model, **reading).rows)
    else:
        values = shared.pairs("--given", given)
        cells = pd.DataFrame([values], dtype="str")
        frame = typed(Source(cells), Hints(**reading, **shared.hints_of(model)), [])
        if len(values) > len(names):
            raise ValueError(f"Only {names} can be given. To fix others, use probgen impute.")
    return pd.concat(select(frame, names, "What is given"), axis=1)
