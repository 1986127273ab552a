"""Compare a replay with what the live head returned."""

from __future__ import annotations

import numpy as np

from postgame.store.spaces import Array

UNCHECKED = float(np.finfo(np.float32).max)
"""The tolerance of a head that gave no repeatable outputs to compare with."""

_RELATIVE = 1e-5
_ROUNDING_MARGIN = 10


def distance(a: Array, b: Array) -> float:
    """The largest difference, where NaN equals NaN and nothing else."""
    if a.shape != b.shape:
        return float("inf")
    with np.errstate(invalid="ignore"):
        gaps = np.abs(a.astype(np.float64) - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return float(np.where(same, 0.0, np.where(np.isnan(gaps), np.inf, gaps)).max(initial=0.0))


def tolerance(outputs: Array, precise: Array | None = None) -> float:
    """How far another processor's rounding may move ``outputs``.

    ``precise`` holds the same outputs in float64, which shows how much this network amplifies it.
    """
    precise = outputs if precise is None else precise
    finite = np.isfinite(outputs) & np.isfinite(precise)
    scale = float(np.abs(outputs[finite]).max(initial=1.0))
    return _RELATIVE * scale + _ROUNDING_MARGIN * distance(outputs[finite], precise[finite])
