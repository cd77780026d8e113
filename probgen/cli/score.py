"""`probgen score`."""

from pathlib import Path
from typing import Any

import click
lazy import pandas as pd

import probgen
from probgen.cli import shards, shared
lazy from probgen.cli import datafiles

METHODS = {
    "exact": "Log-likelihood (exact)",
    "bound": "Lower bound on the log-likelihood (ELBO)",
    "flow": "Log-likelihood (density of the flow)",
    "importance": "Log-likelihood (importance sampling)",
}
PASSES = 1000  # Of a row through the networks, roughly, for the choice of a device.


@click.command()
@shared.model_argument
@click.argument("data", type=shared.DATA)
@click.option("--out", type=shared.OUTPUT, help="A table or array for each row's value and error.")
@click.option("--samples", type=int, help="Draws or probes per row: fewer is quicker, and noisier.")
@shared.force_option
@shared.reading_options
@shared.running_options
def score(
    model_file: Path,
    data: Path,
    out: Path | None,
    force: bool,
    device: str | None,
    samples: int | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Estimate the log-likelihood of each row of DATA under MODEL."""
    if out is not None:
        shared.check_output(out, model_file, data, force=force)
    model = shared.load(model_file, device)
    rows, _, source = shared.read(data, model, **reading)
    if out is not None:
        datafiles.check_output(out, (len(rows), 2), numbers=True)
    context = shared.context_in(model, rows)
    shared.place(model, device, len(rows) * PASSES)

    def work(shard: slice, seed: int | None) -> Any:
        estimate = model.log_likelihood(
            shards.take(rows, shard), shards.take(context, shard), samples=samples, seed=seed
        )
        return {k: shards.on_cpu(v) for k, v in vars(estimate).items() if k != "terms"}

    results = shards.map_shards(len(rows), seed, work)
    fields = (key for key in ("value", "stderr", "pareto_k", "gaps") if results[0][key] is not None)
    estimate = probgen.Estimate(
        **results[0] | {key: shards.concat([r[key] for r in results]) for key in fields}
    )
    seen = estimate.value.new_zeros(len(estimate.value)) + estimate.gaps < estimate.dim
    if not seen.any():
        raise ValueError(f"{data} has no value in any column of the model.")
    if not seen.all():
        click.echo(f"Gave no score to {int((~seen).sum())} rows that have no modelled value.")
    value = estimate.value.double()[seen]
    # The variance over rows already includes each row's Monte Carlo error.
    error = value.std() / len(value) ** 0.5 if len(value) > 1 else estimate.stderr[seen][0]
    click.echo(
        f"{METHODS[estimate.method]}: {value.mean():.4f} nats per row, standard "
        f"error {error:.4f}; {estimate.bits_per_dim[seen].mean():.4f} bits per dimension."
    )
    if estimate.doubtful:
        click.echo(
            f"{estimate.doubtful} rows have a Pareto k above 0.7, and may be scored too low."
        )
    if out is not None:
        table = pd.DataFrame({"log_likelihood": estimate.value, "stderr": estimate.stderr})
        table.loc[~seen.numpy()] = float("nan")
        if source is not None and isinstance(rows, pd.DataFrame):
            # An empty row gets an empty score, so that the rest line up.
            table = table.set_axis(rows.index).reindex(source.cells.index)
            if datafiles.form_of(out):
                used = (
                    shared.hints_of(model)["names"]
                    if model.schema.columns
                    else list(map(str, rows))
                )
                table = _beside(source.cells[source.unused(used)], table)
        datafiles.write(out, table)


def _beside(labels: pd.DataFrame, scores: pd.DataFrame) -> pd.DataFrame:
    """Put a file's own columns before the scores, which give way if their names are taken."""
    while not scores.columns.intersection(labels.columns).empty:
        scores = scores.add_prefix(".")
    return pd.concat([labels, scores], axis=1)
