"""`probgen info`."""

from pathlib import Path

import click

from probgen.cli import shared
lazy from probgen.api.loading import describe


@click.command()
@shared.model_argument
def info(model_file: Path) -> None:
    """Describe MODEL and its columns."""
    for name, value in describe(model_file).items():
        click.echo(f"{name + ':':16}{value}".replace("\n", "\n" + " " * 16))
