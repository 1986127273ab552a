"""``postgame import``."""

from __future__ import annotations

from typing import Any

import click

from postgame.cli import terminal


@click.command("import")
@click.argument("source")
@click.argument("location", metavar="RUN")
@click.option("--models", metavar="DIR", help="Stable-Baselines3 zips to join to the transitions.")
@click.option("--trust", is_flag=True, help="Unpickle the zips, which runs any code in them.")
@click.option("--normalizer", metavar="FILE", help="One VecNormalize file for all zips, or none.")
@click.option("--env", metavar="ID", help="The Gymnasium environment in which zips are played.")
@click.option("--steps", "n_steps", default=2000, show_default=True, help="Steps that each plays.")
@click.option("--episode-length", type=int, help="The time limit of HDF5 without timeouts, or 0.")
@click.option("--feature", "names", multiple=True, help="The next feature's name. Repeatable.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True)
def command(source: str, location: str, names: tuple[str, ...], **options: Any) -> None:
    """Make a run from a Minari dataset, D4RL-style HDF5 or Stable-Baselines3 zips."""
    from postgame.convert import import_run

    terminal.import_from_here(options["env"])
    with terminal.progress("Importing") as progress:
        run = import_run(
            source, location, feature_names=names or None, progress=progress, **options
        )
    terminal.say(
        f"{location}: {len(run):,} steps, {len(run.episodes):,} episodes and "
        f"{len(run.checkpoints):,} checkpoints."
    )
    if run.lossy:
        terminal.warn("Its frames were JPEG, so they are not quite what the agent saw.")
    if not run.checkpoints:
        terminal.warn("Without checkpoints there is no policy to explain. --models adds them.")
