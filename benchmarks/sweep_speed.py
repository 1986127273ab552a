"""``postgame sweep`` on 200 runs of 10,000 episodes: ``python -m benchmarks.sweep_speed``.

The runs' observations are deleted first, so reading one would fail.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.measure import machine, race, verdict
from postgame import Recorder

N_EPISODES = 10_000


def write_sources(folder):
    rng, tables = np.random.default_rng(0), []
    zeros, ends = np.zeros((2 * N_EPISODES, 1)), np.arange(2 * N_EPISODES) % 2 == 1
    for number in range(200):
        config = {"capacity": 500 << number % 8, "seed": number // 8}
        rewards = rng.normal(size=len(ends)) + rng.normal()
        with Recorder(folder / f"runs/{number}.zarr", config=config) as recorder:
            recorder.add_batch(zeros, zeros, rewards, zeros, ends, ends & False)
        tables.append(pl.DataFrame({**config, "length": 2, "score": rewards.reshape(-1, 2).sum(1)}))
    for chunk in list(folder.glob("runs/*/*/*observations/c.*")):
        chunk.unlink()
    pl.concat(tables).write_csv(folder / "episodes.csv")


def main(folder):
    print(machine())
    write_sources(folder)
    command = [sys.executable, "-m", "postgame", "sweep", "--factor", "capacity"]
    call = partial(subprocess.run, check=True, capture_output=True)
    seconds, _ = race(
        {n: partial(call, [*command, folder / n]) for n in ("runs", "episodes.csv")}, 2
    )
    met = [verdict(name, f"{time:.1f} s", "10 s", time < 10) for name, time in seconds.items()]
    return all(met)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
