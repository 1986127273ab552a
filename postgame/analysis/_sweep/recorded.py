"""Runs that postgame recorded. Only their episodes and descriptions are read."""

from __future__ import annotations

import math

import numpy as np
import polars as pl

from postgame.analysis._batch.identity import lineage
from postgame.analysis._sweep import labels
from postgame.analysis._sweep.log import Buffer, Log, Spans
from postgame.analysis._sweep.options import Fields
from postgame.analysis._sweep.tables import BLOCKS
from postgame.errors import InputError, unknown
from postgame.run.run import Run
from postgame.store.spaces import Array, Space

_METRICS = ("score", "return", "evaluation")
_CAPACITIES = ("replay_capacity", "capacity", "buffer_size")
_REWARD_AND_FLAG_BYTES = 5


def read_run(run: Run, name: str, fields: Fields) -> Log:
    """One recorded run."""
    if fields.metric not in (None, *_METRICS):
        raise unknown("metric for recorded runs", fields.metric, _METRICS)
    config = labels.flatten(run.config)
    level = labels.label_of(config[labels.require(config, fields.factor, name, "config key")])
    metric, values, spans = _read_scores(run, name, fields.metric)
    known = np.isfinite(values)
    seed = config.get("seed")
    named = next((config[key] for key in BLOCKS if isinstance(config.get(key), str)), None)
    return Log(
        name=name,
        level=level,
        number=labels.number_of(level),
        block=run.env_id if named is None else str(named),
        origin=name,
        metric=metric,
        values=values[known],
        seed=None if seed is None else labels.label_of(seed),
        spans=spans.take(known),
        has_lengths=True,
        n_empty=int((~known).sum()),
        lineage=lineage(run),
        finished=run.finished,
        config=config,
        buffer=_buffer(run, config),
    )


def _read_scores(run: Run, name: str, metric: str | None) -> tuple[str, Array, Spans]:
    """What was measured, in words; each episode's value; and where the episodes lie."""
    if metric == "evaluation":
        steps, values = run.evaluations["step"].to_numpy(), run.evaluations["return"].to_numpy()
        return "evaluation return", values.astype(float), Spans.of_steps(steps)
    episodes = run.episodes
    scored = episodes["score"].is_not_null().any()
    if metric == "score" and not scored and episodes["complete"].any() and run.units.rewards:
        raise InputError(
            f"{name} holds no true scores, and its rewards are {', '.join(run.units.rewards)}. "
            "Pass --metric return to compare those."
        )
    if metric != "return" and scored:
        words, games = run.units.score, _games(episodes)
    else:
        words, games = run.units.rewards, episodes.filter("complete").with_columns(score="return")
    games = games.sort("end").select(pl.col("score", "start", "end", "length").cast(pl.Float64))
    values, start, end, length = (column.to_numpy() for column in games)
    noun = "return" if metric == "return" or (words and not scored) else "score"
    return noun + (f" ({', '.join(words)})" if words else ""), values, Spans(start, end, length)


def _games(episodes: pl.DataFrame) -> pl.DataFrame:
    """Join each scored episode to the lives before it, which have no score of their own."""
    closes = pl.col("score").is_not_null() | ~pl.col("complete")
    game = (closes.cum_sum() - closes.cast(pl.UInt32)).over("env")
    return (
        episodes.sort("start")
        .group_by("env", game.alias("game"), maintain_order=True)
        .agg(pl.col("score", "end").last(), pl.col("start").first(), pl.col("length").sum())
        .drop_nulls("score")
    )


def _buffer(run: Run, config: dict[str, object]) -> Buffer | None:
    stated = [run.replay_capacity, *(config.get(key) for key in _CAPACITIES)]
    capacity = next(filter(None, (labels.number_of(str(value)) for value in stated)), None)
    if capacity is None:
        return None
    seen, done = run.signature.observation_space, run.signature.action_space
    n_bytes = 2 * _n_bytes(seen) + _n_bytes(done) + _REWARD_AND_FLAG_BYTES
    return Buffer(capacity, len(run), run.n_updates or None, n_bytes)


def _n_bytes(space: Space) -> int:
    return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for _, leaf in space.leaves)
