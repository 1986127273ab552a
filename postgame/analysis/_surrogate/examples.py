"""States labelled by the policy, and their division into training and held-out parts."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from postgame.errors import InputError, PostgameWarning
from postgame.store.spaces import Array

_MIN_EPISODES = 3
_N_BLOCKS = 100
_VALIDATION_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Examples:
    """(state, feature) ``matrix``, (state, component) ``labels`` and (state,) ``gaps``.

    A gap is how much the worst action would lose against the best; 1 where that is unknown.
    """

    matrix: Array
    labels: Array
    gaps: Array

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, rows: Array) -> Examples:
        return Examples(self.matrix[rows], self.labels[rows], self.gaps[rows])

    @classmethod
    def join(cls, parts: Sequence[Examples]) -> Examples:
        columns = zip(*((part.matrix, part.labels, part.gaps) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))


@dataclass(frozen=True, eq=False)
class Division:
    """The rows that are fitted, that choose among the trees, and that only score them.

    No group is in two parts. ``unit`` says whether a group is an episode or a block of rows.
    """

    train: Array
    validation: Array
    test: Array
    groups: Array
    unit: str

    @classmethod
    def of(
        cls, n_states: int, episodes: Array | None, test_share: float, rng: np.random.Generator
    ) -> Division:
        groups, unit = _groups(n_states, episodes)
        n_groups = int(groups.max()) + 1
        n_test = min(max(1, round(test_share * n_groups)), n_groups - 2)
        n_held = n_test + max(1, round(_VALIDATION_SHARE * (n_groups - n_test)))
        ranks = rng.permutation(n_groups)[groups]
        parts = ranks >= n_held, (ranks >= n_test) & (ranks < n_held), ranks < n_test
        train, validation, test = map(np.flatnonzero, parts)
        return cls(train, validation, test, groups, unit)


def _groups(n_states: int, episodes: Array | None) -> tuple[Array, str]:
    if episodes is not None:
        if np.shape(episodes) != (n_states,):
            raise InputError(
                f"episodes has shape {np.shape(episodes)}. Pass one label for each of the "
                f"{n_states:,} states."
            )
        distinct, groups = np.unique(np.asarray(episodes), return_inverse=True)
        if len(distinct) >= _MIN_EPISODES:
            return groups, "episode"
        warnings.warn(
            f"The states come from fewer than {_MIN_EPISODES} episodes, so the surrogate is tested "
            "on other stretches of the episodes that it was fitted to. That flatters it.",
            PostgameWarning,
            stacklevel=4,
        )
    # Neighbouring rows of a run are nearly the same state, so single rows would leak.
    return np.arange(n_states) * min(_N_BLOCKS, n_states) // n_states, "block"
