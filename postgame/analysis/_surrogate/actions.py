"""Actions as a tree sees them: a matrix with one column for each component."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from postgame.analysis._surrogate.link import Clip, Link, Softmax
from postgame.store.spaces import Array


@dataclass(frozen=True, eq=False)
class Continuous:
    """Components that are numbers, each with one score, clipped to ``low`` and ``high``.

    ``centre`` and ``scale`` standardise them for fitting, so that each counts the same.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    low: Array
    high: Array
    centre: Array
    scale: Array

    @classmethod
    def of(
        cls, names: tuple[str, ...], shape: tuple[int, ...], labels: Array, low: Array, high: Array
    ) -> Continuous:
        """Where a bound is infinite but many ``labels`` lie at their extreme, that is the bound."""
        least, most = labels.min(axis=0), labels.max(axis=0)
        near = 1e-3 * (most - least)
        piled_low = ((labels <= least + near).mean(axis=0) > 0.02) & (near > 0)
        piled_high = ((labels >= most - near).mean(axis=0) > 0.02) & (near > 0)
        low = np.where(np.isinf(low) & piled_low, least, np.minimum(low, least))
        high = np.where(np.isinf(high) & piled_high, most, np.maximum(high, most))
        centre = labels.mean(axis=0)
        scale = np.maximum(labels.std(axis=0), 1e-6 * np.abs(centre))
        return cls(names, shape, low, high, centre, np.where(scale > 0, scale, 1.0))

    @property
    def link(self) -> Link:
        return Clip((self.low - self.centre) / self.scale, (self.high - self.centre) / self.scale)

    @property
    def groups(self) -> tuple[slice, ...]:
        """The scores of each component."""
        return self.link.groups

    def targets(self, labels: Array) -> Array:
        """(state, component) actions as the (state, score) targets of a fit."""
        return np.asarray((labels - self.centre) / self.scale)

    def decide(self, scores: Array) -> Array:
        return np.asarray(scores.clip(self.low, self.high))

    def typical(self, labels: Array) -> Array:
        """The scores of the best constant action."""
        return np.asarray(labels.mean(axis=0))


@dataclass(frozen=True, eq=False)
class Discrete:
    """Components that are choices, each with one score per choice; the highest is taken."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    choices: tuple[Array, ...]
    choice_names: tuple[tuple[str, ...], ...]

    @cached_property
    def groups(self) -> tuple[slice, ...]:
        """The scores of each component."""
        ends = np.cumsum([0, *map(len, self.choices)]).tolist()
        return tuple(map(slice, ends, ends[1:]))

    @property
    def link(self) -> Link:
        return Softmax(self.groups)

    def targets(self, labels: Array) -> Array:
        """(state, component) actions as the (state, score) targets of a fit."""
        hits = [labels[:, [i]] == choices for i, choices in enumerate(self.choices)]
        return np.concatenate(hits, axis=1, dtype=np.float64)

    def decide(self, scores: Array) -> Array:
        parts = zip(self.choices, self.groups, strict=True)
        return np.column_stack([values[scores[:, group].argmax(axis=1)] for values, group in parts])

    def typical(self, labels: Array) -> Array:
        """The scores of the best constant action."""
        return np.asarray(self.targets(labels).mean(axis=0))


Actions = Continuous | Discrete
