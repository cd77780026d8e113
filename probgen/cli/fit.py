"""`probgen fit`."""

from pathlib import Path
from typing import Any

import click

import probgen
from probgen.cli import shared
lazy from probgen.cli.datafiles import SUFFIXES
lazy from probgen.data.arrays import select
lazy from probgen.data.parsing import key
lazy from probgen.runtime.distributed import join
lazy from probgen.storage import files

FAMILIES = {"mixture": "Mixture", "ddpm": "DDPM", "vae": "VAE", "hvae": "HierarchicalVAE"}


@click.command()
@click.argument("data", type=shared.DATA)
@click.option("--out", required=True, type=shared.OUTPUT, help="The model file to write.")
@click.option(
    "--model",
    "family",
    type=click.Choice(list(FAMILIES)),
    help="[default: whichever does best; ddpm with --steps, --checkpoint or torchrun]",
)
@click.option(
    "--type",
    "types",
    multiple=True,
    metavar="[COLUMN=]TYPE",
    help="Overrides one column's type, or all numeric ones': real, continuous, positive, count, "
    "bounded:LOW:HIGH, ordinal, boolean, categorical, date, date:FORMAT or ignore.",
)
@click.option("--given", multiple=True, metavar="COLUMN", help="Model the others given this one.")
@click.option("--weights", metavar="COLUMN", help="Holds each row's sampling weight.")
@click.option("--group", metavar="COLUMN", help="Rows that agree in it are held out together.")
@click.option(
    "--likelihood",
    help="One for all cells: gaussian or discretized; for a VAE also bernoulli, "
    "continuous_bernoulli or cross_entropy. [default: discretized for images of integers]",
)
@click.option("--levels", type=int, help="How many values a discretized cell takes. [default: 256]")
@click.option("--steps", type=int, help="Run exactly this many. [default: until it converges]")
@click.option("--max-seconds", type=float, help="Stop after about this long at the latest.")
@click.option(
    "--checkpoint", type=shared.OUTPUT, help="A folder from which the same command resumes."
)
@click.option("--quiet", is_flag=True, help="Show no progress.")
@shared.force_option
@shared.reading_options
@shared.running_options
def fit(
    data: Path,
    out: Path,
    family: str | None,
    types: tuple[str, ...],
    given: tuple[str, ...],
    weights: str | None,
    group: str | None,
    likelihood: str | None,
    levels: int | None,
    quiet: bool,
    force: bool,
    seed: int | None,
    **options: Any,
) -> None:
    """Train a model on DATA: a table, an array or a folder of images."""
    shared.check_output(out, data, force=True)
    _check_model_output(out, options["checkpoint"], force)
    stated = shared.pairs("--type", (text for text in types if "=" in text))
    rows: Any = shared.read(
        data,
        verbatim=frozenset(key(name) for name, kind in stated.items() if kind == "categorical"),
        ignored=frozenset(key(name) for name, kind in stated.items() if kind == "ignore"),
        **{name: options.pop(name) for name in shared.READING},
    ).rows
    for argument, option, name in (("weights", "--weights", weights), ("groups", "--group", group)):
        if name is not None:
            others, column = _split(rows, (name,), option)
            options[argument] = column.iloc[:, 0]
            rows = rows if key(name) in map(key, given) else others
    if general := [text for text in types if "=" not in text]:
        numeric = rows.select_dtypes("number") if hasattr(rows, "columns") else ()
        stated = {
            n: general[-1] for n in numeric if key(n) not in map(key, [*stated, *given])
        } | stated
    rows, context = _split(rows, given, "--given")
    likelihood = likelihood or ("discretized" if data.is_dir() and rows.ndim > 2 else None)
    built: dict[str, Any] = {"likelihood": likelihood, "levels": levels, "types": stated or None}
    options = {name: v for name, v in options.items() if v is not None}
    options |= {"progress": not quiet, "seed": seed}
    if family is None and options.keys().isdisjoint(("steps", "checkpoint")) and join().size == 1:
        model = probgen.learn(rows, context, **built, **options)
        if model.selection is not None and model.selection.note.str.contains("interrupted").any():
            _keep_interrupted(model, out)
            raise KeyboardInterrupt
    else:
        kind = getattr(probgen, FAMILIES[family or "ddpm"])
        model = kind.from_data(rows, context, **built, groups=options.get("groups"), seed=seed)
        try:
            probgen.fit(model, rows, context, **options)
        except KeyboardInterrupt:
            _keep_interrupted(model, out)
            raise
    if join().is_rank_zero:
        model.save(out)
        steps = f" for {model.history.steps} steps" if model.history and model.history.steps else ""
        family = "Gaussian" if model.options.get("single") else model.family
        click.echo(f"Trained a {family}{steps}, and wrote {out}.")


def _split(rows: Any, named: tuple[str, ...], option: str) -> tuple[Any, Any]:
    """Return the columns to model, and those that an option names."""
    if not named:
        return rows, None
    if not hasattr(rows, "columns"):
        raise ValueError(f"{option} names a column, but this data has no names. Use a table.")
    names = [values.name for values in select(rows, named, "DATA", f"{option} names")]
    return rows.drop(columns=names), rows[names]


def _keep_interrupted(model: Any, out: Path) -> None:
    """An earlier model at that path is worth more than a run that was called off."""
    if model.trained and join().is_rank_zero:
        kept, copies = out, 0
        while kept.exists():
            copies += 1
            kept = out.with_name(f"{out.stem}.interrupted{f'-{copies}' * (copies > 1)}{out.suffix}")
        model.save(kept)
        click.echo(f"Interrupted. Wrote the best model so far to {kept}.", err=True)


def _check_model_output(out: Path, checkpoint: Path | None, force: bool) -> None:
    """A model may take the place of an earlier model, and of another file only by force."""
    if out.suffix.lower() in SUFFIXES:
        raise ValueError(
            f"--out is the model's file, but {out} names data. End it in .safetensors."
        )
    if checkpoint is not None and out.resolve() == checkpoint.resolve():
        raise ValueError("--out and --checkpoint are the same path. Give each its own.")
    if out.exists() and not force:
        try:
            files.read(out, "model")
        except ValueError:
            raise ValueError(
                f"{out} exists and is no model that opens, so it would be lost. Choose another "
                "--out, or pass --force."
            ) from None
