"""The lazy arrays of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from postgame.store.reader import select
from postgame.store.spaces import Array, Nested, Space

Reader = Callable[[Any], list[Array]]
_ITERATION_ROWS = 256


class StepArray:
    """One value for each step, read from disk when it is indexed.

    It takes an integer, a slice, an array of integers in any order or a mask, and gives NumPy
    arrays: a dict or tuple of them for ``Dict`` and ``Tuple`` observations.
    """

    def __init__(self, name: str, n_steps: int, read: Reader, space: Space | None = None) -> None:
        self._name = name
        self._n_steps = n_steps
        self._read = read
        self._space = space or Space("box")

    def __len__(self) -> int:
        return self._n_steps

    def __getitem__(self, index: Any) -> Nested:
        rows = select(index, self._n_steps)
        if isinstance(rows, range):
            return self._space.join(self._read(rows))
        leaves = self._read(rows.reshape(-1))
        return self._space.join([leaf.reshape(rows.shape + leaf.shape[1:])[()] for leaf in leaves])

    def __iter__(self) -> Iterator[Nested]:
        for start in range(0, self._n_steps, _ITERATION_ROWS):
            leaves = self._read(range(start, min(start + _ITERATION_ROWS, self._n_steps)))
            yield from map(self._space.join, zip(*leaves, strict=True))

    @property
    def shape(self) -> Nested:
        """The shape of the whole array, or of each leaf."""
        return self._space.join([(len(self), *leaf.shape[1:]) for leaf in self._read(range(0))])

    @property
    def dtype(self) -> Nested:
        """The type of its numbers, or of each leaf's."""
        return self._space.join([leaf.dtype for leaf in self._read(range(0))])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self._space.children:
            raise TypeError(f"The {self._name} have several arrays. Read them with [:].")
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"<{self._name} of {self._n_steps:,} steps>"
