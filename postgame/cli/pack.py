"""``postgame pack``."""

from __future__ import annotations

import click

from postgame.cli import terminal


@click.command("pack")
@click.argument("location", metavar="RUN")
@click.option("--out", metavar="ZIP", help="A path or fsspec URL.  [default: RUN.zip]")
def command(location: str, out: str | None) -> None:
    """Make one zip of a run, which every command reads in place."""
    from postgame.store.pack import pack
    from postgame.store.reader import Store

    store = Store(location)
    with terminal.progress("Packing") as progress:
        target = pack(store, out, progress=progress)
    terminal.say(target)
