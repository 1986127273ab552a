"""``postgame demo``."""

from __future__ import annotations

from itertools import count
from pathlib import Path

import click

from postgame.cli import terminal
from postgame.errors import RunExistsError

_FOLDER = "postgame-demo"


@click.command("demo")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help=f"Where the run and its report go.  [default: {_FOLDER}, numbered if that exists]",
)
@click.option(
    "--steps",
    type=click.IntRange(1_000, 100_000_000),
    default=100_000,
    show_default=True,
    metavar="N",
    help="How long to train. The agent needs about 40,000 steps to steer well.",
)
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    default=0,
    show_default=True,
    metavar="N",
    help="The seed of the agent and its environment.",
)
def command(out: Path | None, steps: int, seed: int) -> None:
    """Train a small agent, record it, explain it and write the report."""
    out = out or _free_folder()
    run = out / "simple-oa.zarr"
    if run.exists():
        raise RunExistsError(f"{run} exists already. Choose another --out, or remove it.")

    from postgame.cli.analyze import analyze_and_report
    from postgame.demo.training import ENV_ID, train

    with terminal.progress("Training DDPG on Simple-OA") as advance:
        episodes = train(run, n_steps=steps, seed=seed, progress=advance)
    share, n_gates = (episodes.returns > 0).mean(), len(episodes.returns)
    terminal.say(f"The agent passes {share:.1%} of {n_gates:,} fresh gates. Its run is in {run}.")
    analyze_and_report([str(run)], out=str(out), env=ENV_ID)


def _free_folder() -> Path:
    names = (_FOLDER if n == 1 else f"{_FOLDER}-{n}" for n in count(1))
    return next(Path(name) for name in names if not Path(name).exists())
