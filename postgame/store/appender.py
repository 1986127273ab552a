"""Append rows to the arrays of a table, a whole chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping

from postgame.store.chunks import Layout, encode
from postgame.store.documents import METADATA, encode_group
from postgame.store.files import Batch
from postgame.store.reader import Column
from postgame.store.schema import Table
from postgame.store.spaces import Array


class ArrayAppender:
    """One array, whose last chunk is kept in memory until it is full."""

    def __init__(self, batch: Batch, key: str, axis: str, layout: Layout) -> None:
        self.layout = layout
        self.n_rows = 0
        self._batch = batch
        self._key = key
        self._axis = axis
        self._tail = layout.new_chunk()
        self._n_staged = 0
        self._n_declared: int | None = None

    def continue_from(self, column: Column, n_rows: int) -> None:
        """Take over the first ``n_rows`` of a stored array."""
        kept = n_rows % self.layout.chunk_rows
        self._tail[:kept] = column[n_rows - kept : n_rows]
        self.n_rows = self._n_staged = n_rows
        self._n_declared = -1

    def append(self, rows: Array) -> None:
        """Add rows, and stage each chunk that they fill."""
        size = self.layout.chunk_rows
        while len(rows):
            position = self.n_rows % size
            part, rows = rows[: size - position], rows[size - position :]
            self._tail[position : position + len(part)] = part
            self.n_rows += len(part)
            if self.n_rows % size == 0:
                self._stage_tail()
                self._tail.fill(0)

    def _stage_tail(self) -> None:
        name = self.layout.chunk_name((self.n_rows - 1) // self.layout.chunk_rows)
        self._batch.put(f"{self._key}/{name}", encode(self._tail))
        self._n_staged = self.n_rows

    def stage(self, *, final: bool) -> None:
        """Stage the last chunk. Only other readers need the array's length, so that can wait."""
        if self._n_staged != self.n_rows:
            self._stage_tail()
        if self._n_declared is None or (final and self._n_declared != self.n_rows):
            name = self._key.rpartition("/")[2]
            metadata = self.layout.metadata(self.n_rows, self._axis, name)
            self._batch.put(f"{self._key}/{METADATA}", metadata)
            self._n_declared = self.n_rows


class TableAppender:
    """A group of arrays. Each takes its dtype and shape from its first rows."""

    def __init__(self, batch: Batch, key: str, table: Table) -> None:
        self.arrays: dict[str, ArrayAppender] = {}
        self._batch = batch
        self._key = key
        self._table = table

    def add_array(self, name: str, layout: Layout) -> ArrayAppender:
        """Begin a column."""
        self.arrays[name] = ArrayAppender(
            self._batch, f"{self._key}/{name}", self._table.axis, layout
        )
        return self.arrays[name]

    def append(self, columns: Mapping[str, Array]) -> None:
        """Add the same number of rows to every column."""
        if not self.arrays:
            self._batch.put(f"{self._key}/{METADATA}", encode_group())
        for name, rows in columns.items():
            if name not in self.arrays:
                dtype = self._table.columns.get(name, rows.dtype.name)
                self.add_array(name, self._table.layout(dtype, rows.shape[1:]))
            self.arrays[name].append(rows)

    def stage(self, *, final: bool) -> None:
        """Stage every column."""
        for array in self.arrays.values():
            array.stage(final=final)
