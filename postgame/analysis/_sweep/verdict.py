"""How far a setting can be lowered: one-sided t bounds on the loss against the baseline.

Levels are tested from the baseline downwards, and testing stops at the first that fails. That
fixed order keeps the chance of passing any inadequate level at alpha, without a correction.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from postgame.analysis._sweep.design import Design
from postgame.analysis._sweep.estimates import variance
from postgame.analysis._sweep.log import counted, listed
from postgame.analysis._sweep.options import Procedure
from postgame.analysis._sweep.power import POWER
from postgame.analysis._sweep.scores import Cells

ADEQUATE, WORSE, UNDECIDED, NOT_REACHED = "adequate", "worse", "undecided", "not reached"

_MAX_NEEDED = 1_000


@dataclass(frozen=True)
class Bound:
    """One level's loss of mean score against the baseline.

    Attributes
    ----------
    at_least, at_most
        One-sided bounds; None where a level has a single run.
    status
        Against the margin, if there is one.
    n_seeds_needed, n_games_needed
        For an undecided level, about how many of either would decide it.
    """

    level: str
    loss: float
    at_least: float | None = None
    at_most: float | None = None
    status: str | None = None
    n_seeds_needed: int | None = None
    n_games_needed: int | None = None


@dataclass(frozen=True)
class Verdict:
    """The answer, and the bounds behind it from the largest level to the smallest."""

    text: str
    smallest_adequate: str | None
    bounds: list[Bound]


def decide(design: Design, cells: Cells, procedure: Procedure) -> Verdict:
    """Find the smallest level that is shown to be within the margin of the baseline."""
    if not cells.raw or np.ptp(np.concatenate([c for game in cells.raw for c in game])) == 0:
        what = "the runs of each game score the same"
        if not cells.is_normalised:
            what = f"every run scores {cells.raw[0][0][0]:.6g}"
        text = (
            f"No variation: {what}, so these scores cannot tell the levels of {design.factor} "
            "apart. Compare a score that is not at its ceiling or floor, such as early learning."
        )
        return Verdict(text, None, [])
    others = [level for level in reversed(range(len(design.levels))) if level != design.baseline]
    bounds = {level: _bound(design, cells, level, procedure) for level in others}
    words = _Words(design, cells, procedure)
    if all(bound.at_most is None for bound in bounds.values()):
        return Verdict(words.single_runs(), None, list(bounds.values()))
    if procedure.margin is None:
        return Verdict(words.without_margin(list(bounds.values())), None, list(bounds.values()))
    if not design.is_ordered:
        return Verdict(words.unordered(list(bounds.values())), None, list(bounds.values()))
    below = [level for level in others if level < design.baseline]
    failed = next((level for level in below if bounds[level].status != ADEQUATE), -1)
    for level in range(failed):
        bounds[level] = replace(
            bounds[level], status=NOT_REACHED, n_seeds_needed=None, n_games_needed=None
        )
    passed, stop = [bounds[level] for level in below if level > failed], bounds.get(failed)
    smallest: str | None = passed[-1].level if passed else design.levels[design.baseline]
    if not passed and stop and stop.status == UNDECIDED:
        smallest = None
    return Verdict(words.descent(passed, stop), smallest, list(bounds.values()))


def _bound(design: Design, cells: Cells, level: int, procedure: Procedure) -> Bound:
    losses = cells.means[:, design.baseline] - cells.means[:, level]
    bound = Bound(design.levels[level], float(losses.mean()))
    samples = (
        [losses] if cells.is_paired else [cells.scores[0][i] for i in (design.baseline, level)]
    )
    if min(map(len, samples)) < 2:
        return replace(bound, status=None if procedure.margin is None else UNDECIDED)
    parts = [variance(sample) / len(sample) for sample in samples]
    width = 0.0
    if sum(parts) > 0:
        df = 1 / sum(
            (v / sum(parts)) ** 2 / (len(s) - 1) for v, s in zip(parts, samples, strict=True)
        )
        width = float(stats.t.isf(procedure.alpha, df)) * math.sqrt(sum(parts))
    bound = replace(bound, at_least=bound.loss - width, at_most=bound.loss + width)
    if procedure.margin is None:
        return bound
    if bound.loss + width <= procedure.margin:
        return replace(bound, status=ADEQUATE)
    if bound.loss - width > procedure.margin:
        return replace(bound, status=WORSE)
    gap = abs(procedure.margin - bound.loss)
    needed = _replicates_needed([variance(s) for s in samples], gap, procedure.alpha)
    needed = needed and max(needed, min(map(len, samples)) + 1)
    if not cells.is_paired:
        return replace(bound, status=UNDECIDED, n_seeds_needed=needed)
    seeds = _seeds_needed_per_game(cells, (design.baseline, level), gap, procedure.alpha)
    return replace(bound, status=UNDECIDED, n_seeds_needed=seeds, n_games_needed=needed)


def _reach(df: float | np.ndarray, alpha: float) -> np.ndarray:
    """How many standard errors a gap has to span for a one-sided test to have `POWER`."""
    return np.asarray(stats.t.isf(alpha, df) + stats.t.ppf(POWER, df))


def _replicates_needed(variances: list[float], gap: float, alpha: float) -> int | None:
    """The sample size that tells a loss from a margin ``gap`` away; None if it is very large."""
    n = np.arange(2, _MAX_NEEDED + 1)
    df = (n - 1) / sum((part / sum(variances)) ** 2 for part in variances)
    enough = _reach(df, alpha) * np.sqrt(sum(variances) / n) <= gap
    return int(n[enough.argmax()]) if enough.any() else None


def _seeds_needed_per_game(
    cells: Cells, pair: tuple[int, int], gap: float, alpha: float
) -> int | None:
    """More seeds shrink only the spread within a cell, not the games' real disagreement."""
    groups = [[game[level] for level in pair] for game in cells.scores]
    fewest = min(len(cell) for group in groups for cell in group)
    if fewest < 2:
        return None
    within = np.mean([sum(map(variance, group)) for group in groups])
    noise = np.mean([sum(variance(cell) / len(cell) for cell in group) for group in groups])
    between = max(variance(cells.means[:, pair[0]] - cells.means[:, pair[1]]) - noise, 0)
    room = len(groups) * (gap / _reach(len(groups) - 1, alpha)) ** 2 - between
    if room <= 0 or within / room > _MAX_NEEDED:
        return None
    return max(math.ceil(within / room), fewest + 1)


def figure(value: float | None) -> str:
    """A number in a sentence."""
    assert value is not None
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value + 0.0:.3g}"


class _Words:
    """The verdict's sentences."""

    def __init__(self, design: Design, cells: Cells, procedure: Procedure) -> None:
        self.factor, self.baseline = design.factor, design.levels[design.baseline]
        self.is_paired = cells.is_paired
        self.units = " of a game's range of scores" if cells.is_normalised else ""
        self.margin = f"{procedure.margin or 0:g}{self.units}"
        self.confidence = f"{100 * (1 - procedure.alpha):g}% confidence"

    def single_runs(self) -> str:
        return (
            "The data cannot tell. With one run at a level, the effect of "
            f"{self.factor} cannot be told from that of the seed. A bound needs at least 2 seeds "
            "a level, and about 5 are a useful start."
        )

    def without_margin(self, bounds: list[Bound]) -> str:
        losses = [
            f"{bound.level} loses at most {figure(bound.at_most)}"
            if bound.at_most >= 0
            else f"{bound.level} gains at least {figure(-bound.at_most)}"
            for bound in bounds
            if bound.at_most is not None
        ]
        units = ", in shares of a game's range of scores" if self.units else ""
        return (
            f"Against {self.factor} {self.baseline}, with {self.confidence} each{units}: "
            f"{listed(losses)}. For a verdict, give the loss that you would accept as --margin."
        )

    def unordered(self, bounds: list[Bound]) -> str:
        outcomes = {ADEQUATE: "Within it", WORSE: "Worse", UNDECIDED: "The data cannot tell for"}
        parts = [
            f"{phrase}: {listed(levels)}."
            for status, phrase in outcomes.items()
            if (levels := [bound.level for bound in bounds if bound.status == status])
        ]
        return (
            f"The levels of {self.factor} have no order, so each is held on its own against "
            f"{self.baseline} and a margin of {self.margin}, with {self.confidence}. "
        ) + " ".join(parts)

    def descent(self, passed: list[Bound], stop: Bound | None) -> str:
        if passed:
            last = passed[-1]
            opening = (
                f"{self.factor} can go down to {last.level}: with {self.confidence} it is no worse "
                f"than {self.baseline} within the margin of {self.margin} (its loss is at most "
                f"{figure(last.at_most)})."
            )
            if any(bound.at_least == bound.at_most for bound in passed):
                opening += (
                    " Part of this rests on scores with no variation, and so assumes that further "
                    "runs would score the same."
                )
        elif stop is None:
            return f"No level of {self.factor} is below the baseline, {self.baseline}."
        else:
            opening = (
                f"No smaller {self.factor} is shown to match {self.baseline} within the margin "
                f"of {self.margin}."
            )
        return f"{opening} {self._stop(stop) if stop else 'No smaller level was tried.'}"

    def _stop(self, stop: Bound) -> str:
        if stop.status == WORSE:
            return f"{stop.level} is worse: it loses at least {figure(stop.at_least)}."
        if stop.at_most is None:
            return f"The data cannot tell for {stop.level}: it needs at least 2 seeds."
        options = [
            counted(n, noun) + suffix
            for n, noun, suffix in (
                (
                    stop.n_seeds_needed,
                    "seed",
                    " a level in each game" if self.is_paired else " a level",
                ),
                (stop.n_games_needed, "game", ""),
            )
            if n
        ]
        remedy = (
            f"About {', or '.join(options)} would tell, if its loss stays near {figure(stop.loss)}."
            if options
            else f"That is so near the margin that even {_MAX_NEEDED:,} seeds might not tell."
        )
        return (
            f"The data cannot tell for {stop.level}: it loses {figure(stop.loss)}, with bounds of "
            f"{figure(stop.at_least)} and {figure(stop.at_most)}. {remedy}"
        )
