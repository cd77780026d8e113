"""`probgen sample`, `score` and `impute`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
lazy import numpy as np
lazy import pandas as pd
lazy import torch

import probgen
from probgen.cli import shared
lazy from probgen.api.base import Family
lazy from probgen.cli import datafiles
lazy from probgen.cli.cells import tidied
lazy from probgen.data.arrays import select
lazy from probgen.data.parsing import key
lazy from probgen.data.pictures import as_bytes

METHODS = {
    "exact": "Log-likelihood (exact)",
    "bound": "Lower bound on the log-likelihood (ELBO)",
    "flow": "Log-likelihood (density of the flow)",
    "importance": "Log-likelihood (importance sampling)",
}
# About how often a row goes through the networks, as far as the choice of a device goes.
SAMPLE_PASSES, SCORE_PASSES = 100, 1000
COUNT = click.IntRange(1, 1 << 31)


@click.command()
@shared.model_argument
@click.option("-n", "count", type=COUNT, help="How many rows. [default: 1000]")
@click.option(
    "--out",
    required=True,
    type=shared.OUTPUT,
    help="A .csv, .tsv, .xlsx, .parquet, .npy or .npz file; for images also .png, or a new folder.",
)
@click.option("--given", multiple=True, metavar="COLUMN=VALUE", help="For a conditional model.")
@click.option("--given-in", type=shared.FILE, help="Or a table of them: a row is drawn for each.")
@shared.reading_options
@shared.running_options
def sample(
    model_file: Path,
    count: int | None,
    out: Path,
    given: tuple[str, ...],
    given_in: Path | None,
    device: str | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Draw rows from MODEL."""
    shared.check_output(out, model_file, given_in)
    model = shared.load(model_file, device)
    context = _given(model, given, given_in, reading)
    count = count or (1000 if given_in is None else len(context))
    _check_fits(model, out, (count, *model.shape))
    if context is not None:
        context = context.iloc[np.arange(count) % len(context)].reset_index(drop=True)
    shared.place(model, device, count * min(model.depth, SAMPLE_PASSES))

    def draw(own: slice, seed: int | None) -> Any:
        return _on_cpu(model.sample(own.stop - own.start, _part(context, own), seed=seed))

    drawn = _joined(shared.in_shares(count, seed, draw))
    _write(
        model, out, drawn if context is None else pd.concat([context, pd.DataFrame(drawn)], axis=1)
    )


@click.command()
@shared.model_argument
@click.argument("data", type=shared.DATA)
@click.option("--out", type=shared.OUTPUT, help="A table or array for each row's value and error.")
@click.option("--samples", type=int, help="Draws or probes per row: fewer is quicker, and noisier.")
@shared.reading_options
@shared.running_options
def score(
    model_file: Path,
    data: Path,
    out: Path | None,
    header: bool | None,
    decimal: str | None,
    device: str | None,
    samples: int | None,
    seed: int | None,
) -> None:
    """Estimate the log-likelihood of each row of DATA under MODEL."""
    if out is not None:
        shared.check_output(out, model_file, data)
    model = shared.load(model_file, device)
    rows, _, places = shared.read(data, header, decimal, model)
    if out is not None:
        datafiles.check_output(out, (len(rows), 2), numbers=True)
    context = shared.context_in(model, rows)
    shared.place(model, device, len(rows) * SCORE_PASSES)

    def work(own: slice, seed: int | None) -> Any:
        found = model.log_likelihood(
            _part(rows, own), _part(context, own), samples=samples, seed=seed
        )
        return {k: _on_cpu(v) for k, v in vars(found).items() if k != "terms"}

    parts = shared.in_shares(len(rows), seed, work)
    each = (key for key in ("value", "stderr", "pareto_k", "gaps") if parts[0][key] is not None)
    estimate = probgen.Estimate(
        **parts[0] | {key: _joined([p[key] for p in parts]) for key in each}
    )
    value = estimate.value.double()
    # The spread over rows already holds each row's Monte Carlo error.
    error = value.std() / len(value) ** 0.5 if len(value) > 1 else estimate.stderr[0]
    click.echo(
        f"{METHODS[estimate.method]}: {value.mean():.4f} nats per row, standard "
        f"error {error:.4f}; {estimate.bits_per_dim.mean():.4f} bits per dimension."
    )
    if estimate.doubtful:
        click.echo(
            f"{estimate.doubtful} rows have a Pareto k above 0.7, and may be scored too low."
        )
    if out is not None:
        table = pd.DataFrame({"log_likelihood": estimate.value, "stderr": estimate.stderr}, places)
        # An empty row gets an empty score, so that the rest line up.
        datafiles.write(out, table if places is None else table.reindex(range(places[-1] + 1)))


@click.command()
@shared.model_argument
@click.argument("data", type=shared.DATA)
@click.option("--out", required=True, type=shared.OUTPUT, help="The completed data, as for sample.")
@click.option(
    "--draws",
    type=COUNT,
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
    rows, _, places = shared.read(data, model=model, whole=True, **reading)
    text = isinstance(rows, pd.DataFrame) and any(kind.kind not in "biuf" for kind in rows.dtypes)
    _check_fits(model, out, (draws * len(rows), *model.shape), text=text)
    context = shared.context_in(model, rows)
    shared.place(model, device, len(rows) * SCORE_PASSES)

    def work(own: slice, seed: int | None) -> Any:
        return _on_cpu(model.impute(_part(rows, own), _part(context, own), draws=draws, seed=seed))

    found = [_joined(parts) for parts in zip(*shared.in_shares(len(rows), seed, work), strict=True)]
    if isinstance(rows, pd.DataFrame):
        if places is not None and len(places) <= places[-1]:  # Empty rows keep their places.
            found = [
                one.convert_dtypes().set_axis(places).reindex(range(places[-1] + 1))
                for one in found
            ]
        numbered: Any = pd.concat(found, keys=range(draws), names=[".draw"]).reset_index(0)
        _write(model, out, numbered if draws > 1 else found[0])
    else:
        _write(model, out, model.schema.write(_joined(found).reshape(-1, *model.shape)))


def _part(rows: Any, own: slice) -> Any:
    return None if rows is None else getattr(rows, "iloc", rows)[own]


def _on_cpu(result: Any) -> Any:
    return result.cpu() if hasattr(result, "cpu") else result


def _joined(parts: Sequence[Any]) -> Any:
    tensors = isinstance(parts[0], torch.Tensor)
    return torch.cat(list(parts)) if tensors else pd.concat(parts, ignore_index=True)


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
        hints, decimal = shared.hints_of(model), reading["decimal"] or "."
        frame = pd.DataFrame(
            {
                k: tidied(pd.Series([v]), decimal, hints["labels"], key(k) in hints["verbatim"], [])
                for k, v in values.items()
            }
        )
        if len(values) > len(names):
            raise ValueError(f"Only {names} can be given. To fix others, use probgen impute.")
    return pd.concat(select(frame, names, "What is given"), axis=1)


def _check_fits(model: Family, out: Path, shape: tuple[int, ...], *, text: bool = False) -> None:
    columns = shared.typed_columns(model)
    text = text or any(c.unit or any(isinstance(v, str) for v in c.labels) for c in columns)
    datafiles.check_output(out, shape, numbers=not text)


def _write(model: Family, out: Path, rows: Any) -> None:
    likelihood = model.codec.likelihood
    rows = rows.cpu().numpy() if isinstance(rows, torch.Tensor) else rows
    if out.suffix.lower() in (".png", ""):
        rows = as_bytes(rows, likelihood)
    elif likelihood.support.is_discrete and not hasattr(rows, "columns"):
        rows = rows.astype(int)
    elif likelihood.support.is_discrete:
        rows = rows.astype({name: int for name in model.schema.columns or () if name in rows})
    datafiles.write(out, rows)
    click.echo(f"Wrote {len(rows)} rows to {out}.")
