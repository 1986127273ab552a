"""DAgger (Ross et al., 2011) with VIPER's weights (Bastani et al., 2018), and choosing a tree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from postgame.analysis._surrogate.driving import Mean, Track
from postgame.analysis._surrogate.examples import Examples
from postgame.analysis._surrogate.fidelity import Fidelity
from postgame.analysis._surrogate.teacher import Teacher
from postgame.analysis._surrogate.tree import Tree
from postgame.store.spaces import Array

# A smaller tree is preferred while it leaves at most this much more of the constant's error.
_RELATIVE_SLACK = 0.05
_ABSOLUTE_SLACK = 1e-5
# More recorded states than this would drown those that the tree reaches itself.
_MAX_RECORDED = 40_000


class Fitter(Protocol):
    """Fits trees of one size."""

    @property
    def name(self) -> str: ...

    def fit(self, examples: Examples, weights: Array) -> Tree: ...


@dataclass(frozen=True, eq=False)
class Attempt:
    """A tree after some rounds, its validation skill, and its practice return less the agent's."""

    name: str
    round: int
    tree: Tree
    skill: float
    practice: Mean | None = None

    @classmethod
    def of(
        cls, name: str, round_: int, tree: Tree, train: Examples, validation: Examples
    ) -> Attempt:
        skill = float(Fidelity.of(tree, validation).skill.value[:-1].mean())
        return cls(name, round_, tree.tidied(train.matrix), skill)

    @property
    def distance(self) -> float:
        """How far its return is from the agent's. Doing better is unfaithful too, if less so."""
        return 0.0 if self.practice is None else max(-self.practice.value, self.practice.value / 3)


def dagger(
    fitter: Fitter,
    first: Attempt,
    teacher: Teacher,
    track: Track,
    parts: tuple[Examples, Examples],
    n_rounds: int,
) -> list[Attempt]:
    """Let the tree drive, have the policy label where it went, and fit again. Gives each round."""
    train, attempts, attempt = parts[0], [], first
    pool = [train.take(np.arange(0, len(train), 1 + len(train) // _MAX_RECORDED))]
    emphasis = [np.ones(len(pool[0]))]
    while True:
        episodes, differences = track.practise(attempt.tree.predict, attempt.round)
        attempts.append(replace(attempt, practice=Mean.of(differences)))
        if attempt.round == n_rounds:
            return attempts
        pool.append(teacher.label(episodes.states))
        emphasis.append(_emphasis(differences)[episodes.episodes])
        examples = Examples.join(pool)
        weights = _by_gap(examples.gaps) * np.concatenate(emphasis)
        tree = fitter.fit(examples, weights / weights.mean())
        attempt = Attempt.of(fitter.name, attempt.round + 1, tree, *parts)


def _by_gap(gaps: Array) -> Array:
    """In proportion to the gap, with a floor that keeps every state in play."""
    return gaps / gaps.mean() + 1e-3 if gaps.any() else np.ones(len(gaps))


def _emphasis(differences: Array) -> Array:
    """A weight from 1 to 11 for each episode, by how far the tree fell short of the agent."""
    shortfall = np.maximum(-differences, 0)
    scale = shortfall.mean() + shortfall.max() / 10
    return 1 + shortfall / scale if scale > 0 else np.ones(len(shortfall))


def best_round(attempts: Sequence[Attempt], tolerance: float) -> Attempt:
    """Of the trees whose return is nearest the agent's, to ``tolerance``, the best fit."""
    nearest = min(attempt.distance for attempt in attempts)
    return max((a for a in attempts if a.distance <= nearest + tolerance), key=lambda a: a.skill)


def best_size(attempts: Sequence[Attempt], tolerance: float) -> Attempt:
    """Of the trees that drive as well as any, the smallest that fits about as well as any."""
    nearest = min(attempt.distance for attempt in attempts)
    contenders = [
        attempt
        for attempt in attempts
        if attempt.practice is None
        or attempt.distance <= nearest + max(tolerance, attempt.practice.error)
    ]
    allowed = min(1 - a.skill for a in contenders) * (1 + _RELATIVE_SLACK) + _ABSOLUTE_SLACK
    return min((a for a in contenders if 1 - a.skill <= allowed), key=lambda a: a.tree.n_leaves)
