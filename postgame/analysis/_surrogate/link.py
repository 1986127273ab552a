"""How a leaf's linear scores become actions, and the convex loss that goes with each way.

Both losses have the gradient ``mean(scores) − targets``, so one Newton solver serves both.
Scores and targets have the outputs on their first axis.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from postgame.store.spaces import Array

# Without a floor, a leaf whose rows are all saturated would take an infinite Newton step.
_MIN_CURVATURE = 1e-3


@dataclass(frozen=True, eq=False)
class Clip:
    """Continuous actions: each score is clipped to its bounds, of shape (output,)."""

    low: Array
    high: Array
    ridge = 1e-10
    least_gain = 0.0

    @property
    def groups(self) -> tuple[slice, ...]:
        """The outputs of each action component."""
        return tuple(slice(k, k + 1) for k in range(len(self.low)))

    def mean(self, scores: Array) -> Array:
        shape = (-1,) + (1,) * (scores.ndim - 1)
        low, high = (bound.astype(scores.dtype).reshape(shape) for bound in (self.low, self.high))
        return np.asarray(np.minimum(np.maximum(scores, low), high))

    def curvature(self, scores: Array, mean: Array) -> Array:
        return np.asarray(np.maximum(scores == mean, scores.dtype.type(_MIN_CURVATURE)))

    def loss(self, scores: Array, targets: Array) -> Array:
        """Half the squared error inside the bounds; beyond them it grows by the clipped error."""
        mean = self.mean(scores)
        error = mean - targets
        return np.asarray((error * (error / 2 + scores - mean)).sum(axis=0))


@dataclass(frozen=True, eq=False)
class Softmax:
    """Discrete actions: each group of outputs scores the choices of one action component."""

    groups: tuple[slice, ...]
    ridge = 2e-6
    least_gain = 0.5
    """What a term must save. One that only tilts a boundary between two rows saves less."""

    def mean(self, scores: Array) -> Array:
        mean = np.empty_like(scores)
        for group in self.groups:
            odds = np.exp(np.maximum(scores[group] - scores[group].max(axis=0), -30))
            mean[group] = odds / odds.sum(axis=0)
        return mean

    def curvature(self, scores: Array, mean: Array) -> Array:
        """Twice the Hessian's diagonal, which bounds it, so that outputs can be solved apart."""
        return np.asarray(np.maximum(2 * mean * (1 - mean), _MIN_CURVATURE / 100))

    def loss(self, scores: Array, targets: Array) -> Array:
        """The cross-entropy."""
        total = -(scores * targets).sum(axis=0)
        for group in self.groups:
            top = scores[group].max(axis=0)
            total += top + np.log(np.exp(np.maximum(scores[group] - top, -30)).sum(axis=0))
        return np.asarray(total)


Link: TypeAlias = Clip | Softmax
