"""Small sweeps for the tests."""

import warnings

import numpy as np
import polars as pl

from postgame import PostgameWarning, Recorder, analysis


def sweep(sources, **options):
    """Tests read the warnings from the result."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", PostgameWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        return analysis.sweep(sources, **{"factor": "capacity"} | options)


def table(scores, **constants):
    """One row per run, from each level's run scores."""
    rows = [
        {"capacity": level, "seed": seed, "score": None if score is None else float(score)}
        for level, runs in scores.items()
        for seed, score in enumerate(runs)
    ]
    return pl.DataFrame([row | constants for row in rows])


def games(scores):
    return pl.concat([table(levels, game=game) for game, levels in scores.items()])


def episodes(means, *, n_seeds=3, n_episodes=6, seed=0):
    """One row per episode. Seeds differ by 1 and episodes by 2."""
    rng = np.random.default_rng(seed)
    rows = [
        (level, run, episode, round(centre + 2 * rng.normal(), 2))
        for level, mean in means.items()
        for run in range(n_seeds)
        for centre in [mean + rng.normal()]
        for episode in range(n_episodes)
    ]
    return pl.DataFrame(rows, ["capacity", "seed", "episode", "score"], orient="row")


def scores_of(result):
    return result.runs.drop_nulls("score").sort("level", "seed", "score")["score"].to_list()


def warned(result, *words):
    return any(all(word in warning for word in words) for warning in result.warnings)


def record(path, lengths, *, reward=1.0, scores=None, n_updates=0, finished=True, **options):
    """A run of these episodes, with 4 float32 features and the same reward at every step."""
    n = sum(lengths)
    states = np.arange(4 * (n + 1), dtype=np.float32).reshape(-1, 4)
    ends = np.isin(np.arange(n), np.cumsum(lengths) - 1)
    per_row = np.full(n, np.nan)
    per_row[ends] = np.nan if scores is None else scores
    evaluations = options.pop("evaluations", ())
    recorder = Recorder(path, **options)
    for half, returns in zip(np.array_split(np.arange(n), 2), evaluations or [(), ()], strict=True):
        recorder.add_batch(
            *(states[half], half % 2, np.full(len(half), reward), states[half + 1]),
            *(ends[half], np.zeros(len(half), bool)),
            scores=per_row[half],
        )
        if returns:
            recorder.log_eval(returns)
    for _ in range(n_updates):
        recorder.log_replay([0, 1])
    recorder.close(finished=finished)
    return path
