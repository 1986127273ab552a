"""What recording adds to a CartPole step, beside Minari, and what an Atari step takes on disk.

python -m benchmarks.recorder [--steps N]
"""

import argparse
import os
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np

import postgame
from benchmarks.measure import machine, race, verdict


def play(env, actions):
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def with_postgame(path, actions):
    with postgame.Recorder(path) as rec:
        play(rec.wrap(gym.make("CartPole-v1")), actions)
    return path


def with_minari(name, actions):
    import minari

    env = minari.DataCollector(gym.make("CartPole-v1"))
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset(options={"minari_autoseed": False})
    metadata = dict.fromkeys(["algorithm_name", "author", "code_permalink", "description"], "none")
    return env.create_dataset(f"{name}-v0", eval_env="CartPole-v1", author_email="none", **metadata)


def cartpole(folder, n_steps):
    os.environ["MINARI_DATASETS_PATH"] = str(folder / "minari")
    actions, numbers = np.random.default_rng(0).integers(2, size=n_steps).tolist(), count()
    few = actions[: n_steps // 50]
    with_minari("warm-up", few[:50])
    seconds, answers = race(
        {
            "bare": lambda: play(gym.make("CartPole-v1"), actions),
            "postgame": lambda: with_postgame(folder / f"{next(numbers)}.zarr", actions),
            "minari": lambda: with_minari(f"cartpole{next(numbers)}", few),
        }
    )
    bare = seconds["bare"] / n_steps * 1e6
    ours = seconds["postgame"] / n_steps * 1e6 - bare
    theirs = seconds["minari"] / len(few) * 1e6 - bare
    episodes = list(answers["minari"].iterate_episodes())
    run = postgame.open_run(answers["postgame"])
    for name, part in (("observations", slice(-1)), ("next_observations", slice(1, None))):
        expected = np.concatenate([episode.observations[part] for episode in episodes])
        np.testing.assert_array_equal(getattr(run, name)[: len(few)], expected)
    print(f"CartPole: {bare:.1f} µs a step bare; Minari adds {theirs:.0f} µs; the rows agree")
    return [
        verdict("added to a step, with the final flush", f"{ours:.2f} µs", "5 µs", ours <= 5),
        verdict("less than Minari adds", f"{theirs / ours:.0f}×", "50×", theirs >= 50 * ours),
    ]


def ms_pacman(folder, n_steps, n_envs):
    import ale_py

    gym.register_envs(ale_py)
    path, rng = folder / f"pacman-{n_envs}.zarr", np.random.default_rng(0)
    with postgame.Recorder(path) as rec:
        envs = rec.wrap(gym.make_vec("ALE/MsPacman-v5", n_envs))
        envs.reset(seed=0)
        while rec.n_steps < n_steps:
            envs.step(rng.integers(9, size=n_envs))
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file()) / rec.n_steps
    start = time.perf_counter()
    postgame.open_run(path).observations[:1000]
    print(f"MsPacman: 1,000 stacks of 4×84×84 are read in {time.perf_counter() - start:.3f} s")
    return verdict(f"a step of {n_envs} env(s) on disk", f"{size:.0f} B", "300 B", size <= 300)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300_000, help="CartPole steps")
    parser.add_argument("--frames", type=int, default=8_000, help="MsPacman steps")
    arguments = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        met = cartpole(Path(folder), arguments.steps)
        if arguments.frames:
            met += [ms_pacman(Path(folder), arguments.frames, n_envs) for n_envs in (1, 8)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
