"""Kill a recording process at random moments, and check what each one leaves.

python -m tests.store.kills 200
"""

import multiprocessing
import random
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np

import postgame
from postgame.run.verify import verify

N_ENVS, LENGTH = 3, 7


def transitions(steps):
    """Every row is a function of its step, so a reader can tell a true prefix."""
    t = steps // N_ENVS
    observations, following = (
        np.stack([steps % N_ENVS, t // LENGTH, t % LENGTH + later], axis=1).astype(np.float32)
        for later in (0, 1)
    )
    return observations, steps % 2, steps / 2, following, t % LENGTH == LENGTH - 1, steps < 0


def record(path, seed, started, committed):
    rng, network = random.Random(seed), None
    if "torch" in sys.modules:
        network = sys.modules["torch"].nn.Linear(3, 2)
    with postgame.Recorder(
        path, action_names=["a", "b"], checkpoint_every=20_000, resume=True
    ) as rec:
        if network is not None:
            rec.watch(q_values=network)
        for turn in count():
            steps = np.arange(rec.n_steps, rec.n_steps + rng.choice([1, 50, 3000, 20_000]))
            rec.add_batch(*transitions(steps), env_ids=steps % N_ENVS)
            rec.log(last=steps[-1])
            rec.log_replay(steps[:4])
            if turn == 0:
                started.send(None)
            if rng.random() < 0.7:
                rec.flush()
                committed.value = rec.n_steps


def kill_once(path, seed):
    """Kill a writer of ``path``, check the run, and return its length."""
    context = multiprocessing.get_context("fork")
    (listener, started), committed = context.Pipe(), context.RawValue("q", 0)
    process = context.Process(target=record, args=(path, seed, started, committed))
    process.start()
    try:
        assert listener.poll(120), "The writer did not start."
        time.sleep(random.Random(seed).uniform(0, 0.4))
    finally:
        process.kill()
        process.join()
    run = postgame.open_run(path)
    assert verify(run).problems == []
    assert len(run) >= committed.value
    assert not run.finished
    if len(run):
        names = [
            "observations",
            "actions",
            "rewards",
            "next_observations",
            "terminated",
            "truncated",
        ]
        for name, expected in zip(names, transitions(np.arange(len(run))), strict=True):
            np.testing.assert_array_equal(getattr(run, name)[:], expected)
        assert (run.scalars["value"] == run.scalars["step"] - 1).all()
    return len(run)


def kill_often(n_kills):
    """Every other writer resumes the one before. Returns the runs' lengths."""
    lengths = []
    for first in range(0, n_kills, 2):
        with tempfile.TemporaryDirectory() as folder:
            lengths += [kill_once(Path(folder, "run.zarr"), seed) for seed in (first, first + 1)]
    return lengths


if __name__ == "__main__":
    if "--without-checkpoints" not in sys.argv:
        import torch

        from postgame.policy.policy import as_policy

        torch.set_num_threads(1)
        as_policy(torch.nn.Linear(3, 2), np.eye(3))  # So that no writer spends its life importing.
    found = kill_often(int(sys.argv[1]))
    print(f"{len(found)} kills left true prefixes of {min(found):,} to {max(found):,} steps.")
