"""``postgame verify``."""

from __future__ import annotations

import click

from postgame.cli import terminal


@click.command("verify")
@click.argument("location", metavar="RUN")
def command(location: str) -> None:
    """Check a run's chunks and episodes, and replay each checkpoint."""
    from postgame.run.run import open_run
    from postgame.run.verify import MAX_PROBLEMS, verify

    run = open_run(location)
    with terminal.progress("Verifying") as progress:
        result = verify(run, progress=progress)
    for note in result.unchecked:
        terminal.warn(note)
    for problem in result.problems:
        terminal.say(problem)
    if n_problems := len(result.problems):
        amount = f"at least {n_problems}" if n_problems >= MAX_PROBLEMS else n_problems
        noun = "problem" if n_problems == 1 else "problems"
        raise click.ClickException(terminal.plain(f"{location} is damaged: {amount} {noun}."))
    terminal.say(
        f"{location} is sound: {len(run):,} steps and {run.store.commit.n_episodes:,} episodes in "
        f"{result.n_chunks:,} chunks; {result.n_heads:,} stored heads reproduce their outputs."
    )
