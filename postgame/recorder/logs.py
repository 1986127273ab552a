"""Check and queue what is recorded beside the steps: scalars, evaluations and replay draws."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from postgame.errors import InputError
from postgame.recorder.ring import to_array
from postgame.recorder.scribe import Draw, Scribe
from postgame.store.spaces import Array


def log_scalars(scribe: Scribe, scalars: Mapping[str, Any]) -> None:
    """Queue named numbers."""
    entries = [(scribe.n_steps, name, _number(value, name)) for name, value in scalars.items()]
    for entry in entries:
        scribe.submit(entry)


def _number(value: Any, name: str) -> float:
    if type(value) is float:
        return value
    array = to_array(value, f"scalar {name!r}")
    if array.size != 1:
        raise InputError(f"The scalar {name!r} has shape {array.shape}. Log one number.")
    return float(array.flat[0])


def log_evaluation(scribe: Scribe, returns: Any) -> None:
    """Queue the returns of evaluation episodes."""
    values = to_array(returns, "list of returns").astype(np.float64).ravel()
    rows = {"step": np.full(len(values), scribe.n_steps), "return": values}
    scribe.submit(lambda writer: writer.append("evaluations", rows), len(values))


def log_draw(scribe: Scribe, steps: Any, priorities: Any, td_errors: Any, held_out: Any) -> None:
    """Count one update, and queue its draws unless they are thinned out."""
    sampled = to_array(steps, "list of steps").ravel()
    update, n_draws = scribe.replay_counts
    draw = None
    if update % scribe.writer.description.replay_every == 0 and len(sampled):
        draw = Draw(
            update,
            scribe.n_steps,
            _recorded(sampled, scribe.n_steps),
            _beside(priorities, "priorities", len(sampled), "float64"),
            _beside(td_errors, "td_errors", len(sampled), "float64"),
            _beside(held_out, "held_out", len(sampled), "bool"),
        )
    scribe.replay_counts = update + 1, n_draws + len(sampled)
    if draw is not None:
        scribe.submit(draw, len(sampled))


def log_known_draw(scribe: Scribe, steps: Array) -> None:
    """`log_draw` for a new int64 vector of steps that the recorder gave, which needs no check."""
    update, n_draws = scribe.replay_counts
    scribe.replay_counts = update + 1, n_draws + len(steps)
    if update % scribe.writer.description.replay_every == 0 and len(steps):
        scribe.submit(Draw(update, scribe.n_steps, steps, None, None, None), len(steps))


def _recorded(sampled: Array, n_steps: int) -> Array:
    if sampled.dtype.kind not in "iu":
        raise InputError(f"The steps hold {sampled.dtype} values. Pass whole numbers.")
    low, high = sampled.min(), sampled.max()
    if low < -1 or high >= n_steps:
        raise InputError(
            f"Step {low if low < -1 else high} was drawn, but the run has {n_steps:,} steps. "
            "Pass the steps that rec.add or rec.last_steps gave, not places in the buffer."
        )
    return sampled.astype(np.int64)


def _beside(values: Any, name: str, n_draws: int, dtype: str) -> Array | None:
    if values is None:
        return None
    array = to_array(values, name)
    if array.size != n_draws:
        raise InputError(f"{name} has {array.size} values, but {n_draws} steps were drawn.")
    return array.astype(dtype).ravel()
