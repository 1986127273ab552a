"""The numbers behind a sweep's figures: boxes, densities and learning curves."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.ndimage import gaussian_filter1d

from postgame.analysis._sweep.design import Design
from postgame.analysis._sweep.log import Log, Spans
from postgame.analysis._sweep.scores import Cells, Scores, rolling_mean
from postgame.store.spaces import Array

_N_BINS = 50
_N_POINTS = 100
_KEYS = {"block": pl.String, "level": pl.String}
_BOX = ("low", "q1", "median", "q3", "high", "minimum", "maximum")


def distributions(
    design: Design, scores: Scores, cells: Cells
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Boxes and densities by level, of runs and of episodes. A null block is all games."""
    boxes, densities = [], []
    for block, of, groups in _samples(design, scores, cells):
        present = {level: g for level, g in zip(design.levels, groups, strict=True) if len(g)}
        boxes += [(block, level, of, len(g), *_box(g)) for level, g in present.items()]
        for level, x, density in _densities(present):
            densities += [(block, level, of, *point) for point in zip(x, density, strict=True)]
    keys = _KEYS | {"of": pl.String}
    box_columns = keys | {"n": pl.Int64} | dict.fromkeys(_BOX, pl.Float64)
    return (
        pl.DataFrame(boxes, box_columns, orient="row"),
        pl.DataFrame(densities, keys | dict.fromkeys(("x", "density"), pl.Float64), orient="row"),
    )


def _samples(
    design: Design, scores: Scores, cells: Cells
) -> Iterator[tuple[str | None, str, list[Array]]]:
    """Over all games, runs are normalised as in the estimates and episodes pooled as they are."""

    def episodes(runs: Array) -> Array:
        return np.concatenate([np.empty(0), *(scores.rows[i] for i in np.flatnonzero(runs))])

    levels = [design.level_of == level for level in range(len(design.levels))]
    if cells.raw:
        yield None, "runs", [np.concatenate(level) for level in zip(*cells.scores, strict=True)]
    yield None, "episodes", [episodes(runs) for runs in levels]
    for block, name in enumerate(design.blocks if cells.is_normalised else ()):
        own = [runs & (design.block_of == block) for runs in levels]
        yield name, "runs", [scores.values[runs] for runs in own]
        yield name, "episodes", [episodes(runs) for runs in own]


def _box(values: Array) -> list[float]:
    """Tukey's box: whiskers end at the last value within 1.5 times the box's height."""
    q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75])
    near = values[(values >= q1 - 1.5 * (q3 - q1)) & (values <= q3 + 1.5 * (q3 - q1))]
    return [min(near.min(), q1), q1, median, q3, max(near.max(), q3), values.min(), values.max()]


def _densities(groups: dict[str, Array]) -> Iterator[tuple[str, Array, Array]]:
    """Gaussian kernel estimates on one grid, with Scott's bandwidth, reflected at its ends."""
    widths = {level: g.std() * len(g) ** -0.2 for level, g in groups.items() if np.ptp(g)}
    if not widths:
        return
    low, high = min(g.min() for g in groups.values()), max(g.max() for g in groups.values())
    step = (high - low) / _N_POINTS
    x = low + step * (np.arange(_N_POINTS) + 0.5)
    for level, width in widths.items():
        bins = np.minimum(((groups[level] - low) / step).astype(int), _N_POINTS - 1)
        shares = np.bincount(bins, minlength=_N_POINTS) / len(bins)
        yield level, x, gaussian_filter1d(shares, max(width / step, 0.5)) / step


def curves(design: Design, scores: Scores, cells: Cells, window: int | None) -> pl.DataFrame:
    """Each level's mean learning curve, with the middle half of its runs as a band.

    Over several games, ``x`` is the share of training and scores are normalised.
    """
    n_bins = int(min(_N_BINS, max(1, np.median([len(log.values) for log in design.logs]))))
    if not scores.in_steps:
        n_bins = int(min(n_bins, scores.horizons.min()))
    heights = np.array(
        [
            _heights(log, scores, scores.horizons[block], n_bins, window)
            for log, block in zip(design.logs, design.block_of, strict=True)
        ]
    )
    progress = (np.arange(n_bins) + 1) / n_bins
    columns = {"level": design.level_of, "game": design.block_of}
    points = pl.DataFrame({name: np.repeat(c, n_bins) for name, c in columns.items()})
    points = points.with_columns(
        progress=np.tile(progress, len(heights)), value=pl.Series(heights.ravel()).fill_nan(None)
    )
    own = pl.col("progress") * pl.lit(pl.Series(scores.horizons)).gather("game")
    if not cells.is_normalised:
        return _bands(points.with_columns(block=pl.lit(None, pl.String), x=own), design)
    ranges = {"game": cells.blocks, "low": cells.lows, "width": cells.widths}
    overall = (
        points.join(pl.DataFrame(ranges, schema_overrides={"game": points["game"].dtype}), "game")
        .group_by("game", "level", "progress")
        .agg(value=((pl.col("value") - pl.col("low")) / pl.col("width")).mean())
        .with_columns(block=pl.lit(None, pl.String), x="progress")
    )
    each = points.with_columns(block=pl.lit(pl.Series(design.blocks)).gather("game"), x=own)
    return pl.concat([_bands(overall, design), _bands(each, design)])


def _bands(points: pl.DataFrame, design: Design) -> pl.DataFrame:
    value = pl.col("value")
    return (
        points.drop_nulls("value")
        .sort("game", "level", "x")
        .group_by("block", "level", "x")
        .agg(
            pl.col("game").first(),
            value=value.mean(),
            low=value.quantile(0.25, "linear"),
            high=value.quantile(0.75, "linear"),
        )
        .sort(pl.when(pl.col("block").is_not_null()).then("game"), "level", "x")
        .drop("game")
        .with_columns(level=pl.lit(pl.Series(design.levels)).gather("level"))
    )


def _heights(log: Log, scores: Scores, horizon: float, n_bins: int, window: int | None) -> Array:
    """The mean height of a run's learning curve in equal bins up to ``horizon``."""
    spans = log.spans if scores.in_steps else Spans.of_lengths(np.ones(len(log.values)))
    assert spans is not None
    values = rolling_mean(log.values, window) if scores.kind == "rolling" else log.values
    rates = spans.weight / np.where(spans.end > spans.start, spans.end - spans.start, np.inf)
    edges = np.linspace(0, horizon, n_bins + 1)

    def integrals(heights: Array) -> Array:
        """Over each bin, of a sum of boxes. Each box is a ramp up less a later ramp up."""
        total = np.zeros(n_bins + 1)
        for corner, sign in ((spans.start, 1), (spans.end, -1)):
            first = np.searchsorted(edges, corner)
            slopes = np.bincount(first, heights, n_bins + 2)[:-1].cumsum()
            offsets = np.bincount(first, heights * corner, n_bins + 2)[:-1].cumsum()
            total += sign * (slopes * edges - offsets)
        return np.diff(total)

    mass = integrals(rates)
    covered = np.where(mass > 1e-6 * mass.max(), mass, np.nan)
    return np.asarray(values[0] + integrals(rates * (values - values[0])) / covered)
