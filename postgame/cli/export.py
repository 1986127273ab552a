"""``postgame export``."""

from __future__ import annotations

import click

from postgame.cli import terminal


@click.command("export")
@click.argument("location", metavar="RUN")
@click.argument("destination", metavar="DEST")
def command(location: str, destination: str) -> None:
    """Write a run's steps as a Minari dataset, or as Parquet if DEST ends in .parquet."""
    from postgame.convert import export_run

    with terminal.progress("Exporting") as progress:
        export_run(location, destination, progress=progress)
    terminal.say(destination)
