"""The preallocated rows that the training thread fills and the background thread empties."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from postgame.errors import InputError, PostgameWarning
from postgame.store.episodes import Transitions
from postgame.store.spaces import Array, Nested, Space

FIRST, MIDWAY, NEXT_UNKNOWN = 1, 2, 4
_RING_BYTES = 32 << 20
_MAX_ROWS = 1 << 15
_MIN_ROWS = 8


def to_array(value: Any, what: str) -> Array:
    """``value`` as an array of numbers. A tensor may be on any device, and may carry gradients."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"The {what} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"The {what} is a {type(value).__name__} of {array.dtype}. Pass numbers.")
    return array


def split(space: Space, value: Nested, what: str = "observation") -> list[Any]:
    """The leaves of a value, or of a batch of them."""
    try:
        return space.split(value)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"The {what} does not have the layout {space}.") from error


class Lane:
    """One array of the ring. It takes nothing that it would have to broadcast or truncate."""

    def __init__(self, what: str, n_rows: int, shape: tuple[int, ...], dtype: str) -> None:
        self.array = np.zeros((n_rows, *shape), dtype)
        self._what = what
        self._shape = shape
        self._exact: set[object] = {self.array.dtype}
        if dtype in ("int64", "float64"):
            self._exact |= {int, bool} if dtype == "int64" else {int, bool, float}
        self._rounded = False

    def put(self, index: int, value: Any) -> None:
        """Copy one row in."""
        known = getattr(value, "dtype", type(value)) in self._exact
        if known and getattr(value, "shape", ()) == self._shape:
            self.array[index] = value
        else:
            self.array[index] = self.conform(value, self._shape)

    def conform_batch(self, values: Any, n_rows: int) -> Array:
        """``values`` as rows that fit."""
        return self.conform(values, (n_rows, *self._shape))

    def conform(self, value: Any, shape: tuple[int, ...]) -> Array:
        """``value`` in this shape. Only axes of length one may differ."""
        array = to_array(value, self._what)
        if array.shape != shape:
            if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
                raise InputError(
                    f"The {self._what} has shape {array.shape}, but {shape} was expected. Check "
                    "it against the environment's space, and that it is not a batch."
                    if shape == self._shape
                    else f"The batch of {self._what}s has shape {array.shape}, but {shape} was "
                    "expected. Check it against the environment's space."
                )
            array = array.reshape(shape)
        if array.dtype not in self._exact:
            self._check_loss(array)
        return array

    def _check_loss(self, array: Array) -> None:
        dtype = self.array.dtype
        if np.can_cast(array.dtype, dtype):
            self._exact.add(array.dtype)
            return
        with np.errstate(invalid="ignore", over="ignore"):
            if self._rounded or np.array_equal(array.astype(dtype), array, equal_nan=True):
                return
        problem = f"The {self._what} came as {dtype} at first, and now has {array.dtype} values"
        if dtype.kind != "f":
            raise InputError(f"{problem} that {dtype} cannot hold. Keep to one dtype.")
        self._rounded = True
        warnings.warn(
            f"{problem}. They are stored rounded to {dtype}. Keep to one dtype to avoid that.",
            PostgameWarning,
            stacklevel=2,
        )


class Ring:
    """Step ``s`` lies in row ``s % capacity``."""

    def __init__(
        self,
        space: Space,
        dtypes: Sequence[str],
        action: tuple[tuple[int, ...], str],
        info_shapes: dict[str, tuple[int, ...]],
    ) -> None:
        self.space = space
        leaves = [
            (f" {'.'.join(path)!r}" if path else "", leaf.shape, dtype)
            for (path, leaf), dtype in zip(space.leaves, dtypes, strict=True)
        ]
        row_bytes = 2 * sum(np.dtype((dtype, shape)).itemsize for _, shape, dtype in leaves)
        self.capacity = n = max(_MIN_ROWS, min(_MAX_ROWS, _RING_BYTES // row_bytes))
        self.observations, self.next_observations = (
            [Lane(name + key, n, shape, dtype) for key, shape, dtype in leaves]
            for name in ("observation", "next observation")
        )
        self.actions = Lane("action", n, *action)
        self.rewards = Lane("reward", n, (), "float64")
        self.infos = {k: Lane(f"info[{k!r}]", n, s, "float64") for k, s in info_shapes.items()}
        self.terminated = np.zeros(n, bool)
        self.truncated = np.zeros(n, bool)
        self.env_ids = np.zeros(n, np.int32)
        self.scores = np.zeros(n)
        self.marks = np.zeros(n, np.uint8)

    def view(self, start: int, stop: int) -> Transitions:
        """The steps from ``start``, up to ``stop`` or to where the ring turns over."""
        rows = slice(start % self.capacity, start % self.capacity + stop - start)
        marks = self.marks[rows]
        return Transitions(
            observations=[lane.array[rows] for lane in self.observations],
            next_observations=[lane.array[rows] for lane in self.next_observations],
            actions=self.actions.array[rows],
            rewards=self.rewards.array[rows],
            terminated=self.terminated[rows],
            truncated=self.truncated[rows],
            env_ids=self.env_ids[rows],
            scores=self.scores[rows],
            first=marks & FIRST > 0,
            midway=marks & MIDWAY > 0,
            next_unknown=marks & NEXT_UNKNOWN > 0,
            infos=[lane.array[rows] for lane in self.infos.values()],
        )

    def copy(self, steps: Array) -> tuple[Nested, Array]:
        """The observations and actions of recent steps."""
        rows = steps % self.capacity
        observations = self.space.join([lane.array[rows] for lane in self.observations])
        return observations, self.actions.array[rows]
