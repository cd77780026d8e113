"""`probgen plot`."""

from pathlib import Path
from typing import Any

import click
lazy import matplotlib
lazy import xarray

from probgen.cli import shared
lazy from probgen import plot as plots
lazy from probgen.storage import files

KINDS = ("history", "samples", "chain", "bound", "latents", "bands")
PASSES = 100_000  # Of a row through the networks, in a typical plot.
FORMATS = (".png", ".svg", ".pdf")


@click.command()
@click.argument("kind", type=click.Choice(KINDS))
@shared.model_argument
@click.argument("data", type=shared.DATA, required=False)
@click.option("--out", required=True, type=shared.OUTPUT, help="A .png, .svg or .pdf file.")
@click.option("--column", "columns", multiple=True, help="For samples: a column to show.")
@click.option("--variable", help="For bands: the site to show.")
@shared.force_option
@shared.reading_options
@shared.running_options
def plot(
    kind: str,
    model_file: Path,
    data: Path | None,
    out: Path,
    columns: tuple[str, ...],
    variable: str | None,
    force: bool,
    device: str | None,
    seed: int | None,
    **reading: Any,
) -> None:
    """Draw a picture of MODEL.

    \b
    history  the training curves
    samples  draws of the model against DATA
    chain    DATA turning into noise, and noise into draws (a DDPM)
    bound    what each step or level costs on DATA
    latents  where DATA lies in the latent space (a VAE)
    bands    a posterior's intervals; in place of MODEL, give its netCDF file
    """
    matplotlib.use("agg")
    shared.check_output(out, model_file, data, force=force)
    if out.suffix.lower() not in FORMATS:
        raise ValueError(f"{out} must end in {', '.join(FORMATS)}.")
    drawn: Any
    if kind == "bands":
        drawn = plots.bands(xarray.open_datatree(model_file), variable)
    elif kind == "history":
        drawn = plots.history(shared.load(model_file, device))
    elif data is None:
        raise ValueError(f"This plot needs rows: probgen plot {kind} MODEL DATA --out FILE.")
    else:
        model = shared.load(model_file, device)
        rows = shared.read(data, model=model, **reading).rows
        shared.place(model, device, PASSES)
        options = {"columns": columns or None} if kind == "samples" else {}
        drawn = getattr(plots, kind)(
            model, rows, shared.context_in(model, rows), seed=seed, **options
        )
    with files.replacing(out) as file:
        figure = (drawn.flat[0] if hasattr(drawn, "flat") else drawn).figure
        figure.savefig(file, format=out.suffix[1:].lower(), dpi=120)
    click.echo(f"Wrote {out}.")
