"""Notice columns of a table that look like settings, and that no option names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from postgame.analysis._sweep.sheet import Sheet
from postgame.store.spaces import Array

_MOST_VALUES = 100


def unused_settings(
    sheet: Sheet, columns: Sequence[str], runs: Sequence[tuple[str, str, str, Array]]
) -> Iterator[str]:
    """Warnings about ``columns``. Each of ``runs`` is its level, game, name and rows."""
    for column in columns:
        cells = sheet.cells[column]
        if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
            continue
        n_values = cells.n_unique()
        if not 1 < n_values <= min(_MOST_VALUES, len(cells) / 2):
            continue
        codes = sheet.labels(column).rank("dense").to_numpy()
        stretches = np.array([np.count_nonzero(np.diff(codes[run[3]])) + 1 for run in runs])
        distinct = np.array([len(np.unique(codes[run[3]])) for run in runs])
        # A setting holds for one stretch of rows. A measurement comes and goes.
        if np.mean((stretches == distinct) & (distinct > max(1, n_values / 2))) > 0.5:
            yield (
                f"{sheet.name}: rows with different values of {column!r} were merged into one "
                "run. If it is a setting or a game, compare one value at a time or pass it as "
                "--block; if it tells runs apart, as --run."
            )
        elif (distinct == 1).all() and n_values <= len(runs) / 2:
            by_cell: dict[tuple[str, str], set[int]] = {}
            for level, block, _, rows in runs:
                by_cell.setdefault((level, block), set()).add(codes[rows[0]])
            if any(len(values) > 1 for values in by_cell.values()):
                yield (
                    f"{sheet.name}: runs of one level differ in {column!r}, and are compared as "
                    "if they were seeds. If it is a setting or a game, pass it as --block."
                )
