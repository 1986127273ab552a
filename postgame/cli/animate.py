"""``postgame animate``."""

from __future__ import annotations

from typing import Any

import click

from postgame.cli import terminal


@click.command("animate")
@click.argument("location", metavar="RUN")
@click.option("--episode", type=int, help="Its row in run.episodes. Default: the last whole one.")
@click.option("--out", default="episode.gif", show_default=True, help="A .gif, .webp or .png file.")
@click.option("--step", type=int, help="The checkpoint. Default: the one in force at its start.")
@click.option("--output", help="The output to explain. Default: the action taken at each step.")
@click.option(
    "--start", default=0, show_default=True, help="The first step of the episode to show."
)
@click.option("--steps", "n_steps", default=300, show_default=True, help="The most steps to show.")
@click.option("--background", "n_background", default=32, show_default=True, help="States.")
@click.option("--head", help="The head to explain. Default: the run's first.")
@click.option("--fps", default=10.0, show_default=True, help="Frames a second.")
@click.option("--device", default="cpu", show_default=True, help="Where torch runs, such as cuda.")
def command(location: str, **options: Any) -> None:
    """Save an episode of frames as an animation with its Deep SHAP heatmap."""
    from postgame.report import write_animation

    with terminal.progress("Explaining frames") as progress:
        written = write_animation(location, progress=progress, **options)
    terminal.say(written)
