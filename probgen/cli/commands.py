"""The `probgen` command. The subcommands' imports are lazy, so --help is quick."""

import warnings
from typing import Any

import click

import probgen
from probgen.cli import fit, impute, info, plot, sample, score
from probgen.runtime.signals import interruptible


class _Commands(click.Group):
    """Prints refusals and warnings as plain messages."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), interruptible():
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {text}", err=True)
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise
            except (ValueError, OSError, FloatingPointError, MemoryError) as error:
                raise click.ClickException(str(error) or "Out of memory.") from None


@click.group(
    cls=_Commands,
    commands=[fit.fit, info.info, sample.sample, score.score, impute.impute, plot.plot],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(probgen.__version__, prog_name="probgen")
def main() -> None:
    """Learn a generative model of a table or of images. Draw rows, score them, and fill gaps."""
