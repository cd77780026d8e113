"""The commands. Each imports what it needs when it runs, so that --help answers at once."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import probgen

if TYPE_CHECKING:
    from probgen.cli.datafiles import Table
    from probgen.families.base import Family

FAMILIES = {"ddpm": "DDPM", "vae": "VAE", "hvae": "HierarchicalVAE"}
METHODS = {
    "bound": "Lower bound on the log-likelihood (ELBO)",
    "flow": "Log-likelihood (density of the flow)",
    "importance": "Log-likelihood (importance sampling)",
}
INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(path_type=Path)

seed_option = click.option("--seed", type=int, help="Makes the result repeat exactly.")
device_option = click.option(
    "--device", help="Such as cpu or cuda. [default: cuda if there is one]"
)
header_option = click.option(
    "--header/--no-header",
    default=None,
    help="Whether a CSV's first line names its columns. [default: yes if it holds text]",
)

decimal_option = click.option(
    "--decimal", type=click.Choice([".", ","]), help="A CSV's decimal mark, where it is in doubt."
)


class _Commands(click.Group):
    """Prints refusals and warnings as plain messages."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {text}", err=True)
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError, FloatingPointError, MemoryError) as error:
                raise click.ClickException(str(error) or "Out of memory.") from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(probgen.__version__, prog_name="probgen")
def main() -> None:
    """Learn a generative model from rows of numbers, draw from it, and score rows with it."""


@main.command()
@click.argument("data", type=INPUT)
@click.option("--out", required=True, type=OUTPUT, help="The model file to write.")
@click.option(
    "--model", "family", type=click.Choice(list(FAMILIES)), default="ddpm", show_default=True
)
@click.option(
    "--likelihood",
    default="gaussian",
    show_default=True,
    help="Or discretized; for a VAE also bernoulli, continuous_bernoulli or cross_entropy.",
)
@click.option("--levels", type=int, help="How many values a discretized cell takes. [default: 256]")
@click.option("--steps", type=int, help="Run exactly this many. [default: until it converges]")
@click.option("--max-seconds", type=float, help="Stop after about this long at the latest.")
@click.option("--checkpoint", type=OUTPUT, help="A folder from which the same command resumes.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
@header_option
@decimal_option
@device_option
@seed_option
def fit(
    data: Path,
    out: Path,
    family: str,
    likelihood: str,
    levels: int | None,
    quiet: bool,
    header: bool | None,
    decimal: str | None,
    seed: int | None,
    **options: Any,
) -> None:
    """Train a model on DATA, a .npy or a numeric .csv file."""
    _check_output(out, data)
    _check_model_output(out)
    rows = _read(data, header, decimal).rows
    kind = getattr(probgen, FAMILIES[family])
    model = kind.from_data(rows, likelihood=likelihood, levels=levels, seed=seed)
    try:
        history = probgen.fit(model, rows, progress=not quiet, seed=seed, **options)
    except KeyboardInterrupt:
        # An earlier model at that path is worth more than a run that was called off.
        kept = out.with_name(f"{out.stem}.interrupted{out.suffix}") if out.exists() else out
        if not model.untrained:
            model.save(kept)
            click.echo(f"Interrupted. Wrote the best model so far to {kept}.", err=True)
        raise
    model.save(out)
    click.echo(f"Trained a {model.family} for {history.steps} steps, and wrote {out}.")


@main.command()
@click.argument("model_file", metavar="MODEL", type=INPUT)
@click.option("-n", "count", type=int, default=1000, show_default=True, help="How many rows.")
@click.option("--out", required=True, type=OUTPUT, help="The .npy or .csv file to write.")
@device_option
@seed_option
def sample(model_file: Path, count: int, out: Path, device: str | None, seed: int | None) -> None:
    """Draw rows from MODEL."""
    import numpy as np
    import torch

    from probgen.cli import datafiles

    _check_output(out, model_file)
    model = _load(model_file, device)
    if datafiles.check_suffix(out) == ".csv" and len(model.shape) > 1:
        raise ValueError(f"Rows of shape {model.shape} do not fit in a CSV. Write a .npy file.")
    drawn = model.sample(count, seed=seed)
    rows = np.asarray(drawn.cpu() if isinstance(drawn, torch.Tensor) else drawn)
    whole = model.space.likelihood.support.is_discrete
    datafiles.write(out, rows.astype(int) if whole else rows, model.space.columns)
    click.echo(f"Wrote {count} rows to {out}.")


@main.command()
@click.argument("model_file", metavar="MODEL", type=INPUT)
@click.argument("data", type=INPUT)
@click.option("--out", type=OUTPUT, help="A .csv or .npy file for each row's value and error.")
@click.option("--samples", type=int, help="Draws or probes per row: fewer is quicker, and noisier.")
@header_option
@decimal_option
@device_option
@seed_option
def score(
    model_file: Path,
    data: Path,
    out: Path | None,
    header: bool | None,
    decimal: str | None,
    device: str | None,
    **options: Any,
) -> None:
    """Estimate the log-likelihood of each row of DATA under MODEL."""
    import pandas as pd
    import torch

    from probgen.cli import datafiles

    if out is not None:
        _check_output(out, model_file, data)
        datafiles.check_suffix(out)
    model = _load(model_file, device)
    rows, places = _read(data, header, decimal, model.space.columns or ())
    estimate = model.log_likelihood(rows, **options)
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
        table = torch.stack([estimate.value, estimate.stderr], -1).cpu().numpy()
        if places is not None:  # An empty row gets an empty score, so that the rest line up.
            table = pd.DataFrame(table, places).reindex(range(places[-1] + 1)).to_numpy()
        datafiles.write(out, table, ["log_likelihood", "stderr"])


@main.command()
@click.argument("model_file", metavar="MODEL", type=INPUT)
def info(model_file: Path) -> None:
    """Describe MODEL."""
    from probgen.families.loading import describe

    for name, value in describe(model_file).items():
        click.echo(f"{name + ':':16}{value}")


def _check_output(out: Path, *inputs: Path) -> None:
    """Refuse before any work is done an output that cannot be written, or that is an input."""
    from probgen.algorithms.files import check_writable

    check_writable(out)
    if out.exists() and any(out.samefile(path) for path in inputs):
        raise ValueError(f"{out} is also an input, and would be lost. Choose another --out.")


def _check_model_output(out: Path) -> None:
    """A model may take the place of an earlier model, but never of data."""
    from probgen.algorithms import files
    from probgen.cli.datafiles import SUFFIXES

    if out.suffix.lower() in SUFFIXES:
        raise ValueError(
            f"--out is the model's file, but {out} names data. End it in .safetensors."
        )
    if out.exists() and out.stat().st_size:
        try:
            files.read(out, "model")
        except ValueError:
            raise ValueError(
                f"{out} exists and is no model that opens, so it would be lost. Choose another "
                "--out, or delete it first."
            ) from None


def _read(path: Path, *how: Any) -> "Table":
    from probgen.cli import datafiles

    table = datafiles.read(path, *how)
    names = "named" if hasattr(table.rows, "columns") else "unnamed"
    click.echo(f"Read {path}: shape {table.rows.shape}, {names} columns.", err=True)
    return table


def _load(path: Path, device: str | None) -> "Family":
    model = probgen.load(path, device=device)
    if model.contexts.width:
        raise ValueError(f"{path} is conditional. Use it from Python, where calls take context=.")
    return model
