"""Linear model trees of rising size, fitted in standard units and given back in the user's."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor

from postgame.analysis._surrogate.actions import Continuous
from postgame.analysis._surrogate.draft import Node, Sample
from postgame.analysis._surrogate.examples import Examples
from postgame.analysis._surrogate.growth import Grower
from postgame.analysis._surrogate.tree import Formula, Leaf, Split, Tree
from postgame.store.spaces import Array

MAX_CANDIDATES = 32
"""How many features one tree may choose from. Fitting costs the square of this."""

_MAX_ROWS = 80_000
_SCREENING_ROWS = 4_096


@dataclass(frozen=True, eq=False)
class _Units:
    """Carries examples into standard units, and trees back out."""

    blank: Tree
    columns: Array
    centre: Array
    scale: Array
    rng: np.random.Generator

    @classmethod
    def of(cls, blank: Tree, examples: Examples, rng: np.random.Generator) -> _Units:
        columns = np.flatnonzero(np.ptp(examples.matrix, axis=0) > 0)
        if len(columns) > MAX_CANDIDATES:
            some = examples.take(rng.permutation(len(examples))[:_SCREENING_ROWS])
            targets = blank.actions.targets(some.labels)
            columns = columns[_screen(some.matrix[:, columns], targets, rng)]
        matrix = examples.matrix[:, columns].astype(np.float64)
        return cls(blank, columns, matrix.mean(axis=0), matrix.std(axis=0), rng)

    def sample(self, examples: Examples, weights: Array) -> Sample:
        rows = self.rng.permutation(len(examples))[:_MAX_ROWS]
        x = np.ones((len(self.columns) + 1, len(rows)))
        x[:-1] = ((examples.matrix[np.ix_(rows, self.columns)] - self.centre) / self.scale).T
        actions = self.blank.actions
        return Sample(
            x, actions.targets(examples.labels[rows]).T.copy(), weights[rows], actions.link
        )

    def tree(self, root: Node, sample: Sample) -> Tree:
        return replace(self.blank, root=self._node(root, sample))

    def _node(self, node: Node, sample: Sample) -> Split | Leaf:
        if node.gate is None:
            return Leaf(self._leaf(node.coefficients, sample), 0.0)
        left, right = map(self._node, node.children, node.sides(sample))
        # The feature that weighs most goes first, with the coefficient 1.
        main = np.abs(node.gate[:-1]).argmax()
        if node.gate[main] < 0:
            left, right = right, left
        formula = self._formula(node.gate)
        unit = formula.terms[0][1]
        test = Formula(0.0, tuple((j, c / unit) for j, c in formula.terms))
        return Split(test, -formula.intercept / unit, left, right, 0.0)

    def _leaf(self, coefficients: Array, sample: Sample) -> tuple[Formula | None, ...]:
        actions = self.blank.actions
        scores = coefficients @ sample.x
        if isinstance(actions, Continuous):
            own = coefficients * actions.scale[:, None]
            own[:, -1] += actions.centre
            return tuple(map(self._formula, own))
        formulas: list[Formula | None] = []
        for group in actions.groups:
            # Only differences between scores matter, so the commonest choice is given 0.
            wins = np.bincount(scores[group].argmax(axis=0), minlength=len(scores[group]))
            made = wins > 0 if wins.any() else np.ones(len(wins), bool)
            rows = zip(coefficients[group] - coefficients[group][wins.argmax()], made, strict=True)
            formulas += [self._formula(row) if is_made else None for row, is_made in rows]
        return tuple(formulas)

    def _formula(self, row: Array) -> Formula:
        """A standardised row of coefficients, its weightiest term first."""
        slopes = row[:-1] / self.scale
        order = np.argsort(-np.abs(row[:-1]), kind="stable")[: np.count_nonzero(row[:-1])]
        terms = tuple((int(self.columns[j]), float(slopes[j])) for j in order)
        return Formula(float(row[-1] - slopes @ self.centre), terms)


def _screen(matrix: Array, targets: Array, rng: np.random.Generator) -> Array:
    """The features that a linear fit or a small forest finds most useful, ranked in turn."""
    z = (matrix - matrix.mean(axis=0, dtype=float)) / (matrix.std(axis=0, dtype=float) + 1e-30)
    ridge = 0.01 * len(z) * np.eye(z.shape[1])
    slopes = np.linalg.solve(z.T @ z + ridge, z.T @ (targets - targets.mean(axis=0)))
    forest = ExtraTreesRegressor(
        16, min_samples_leaf=8, max_features=0.5, random_state=int(rng.integers(2**31))
    )
    forest.fit(z, targets if targets.shape[1] > 1 else targets[:, 0])
    merits = np.stack([np.square(slopes).sum(axis=1), forest.feature_importances_])
    ranks = (-merits).argsort(axis=1).argsort(axis=1).min(axis=0)
    return np.sort(np.argsort(ranks, kind="stable")[:MAX_CANDIDATES])


@dataclass(eq=False)
class Linear:
    """Fits trees within one budget of leaves, each starting from the one before."""

    units: _Units
    grower: Grower
    budget: int
    root: Node

    @property
    def name(self) -> str:
        return "Linear, 1 leaf" if self.budget == 1 else f"Linear, up to {self.budget} leaves"

    def fit(self, examples: Examples, weights: Array) -> Tree:
        sample = self.units.sample(examples, weights)
        self.root = self.grower.improve(self.root, sample, self.budget)
        return self.units.tree(self.grower.finish(self.root, sample), sample)


def linear_trees(
    blank: Tree, examples: Examples, grower: Grower, max_leaves: int, rng: np.random.Generator
) -> Iterator[tuple[Linear, Tree]]:
    """For budgets of 1, 2, 4 … ``max_leaves``, a fitter and its tree."""
    units = _Units.of(blank, examples, rng)
    sample = units.sample(examples, np.ones(len(examples)))
    root = grower.sprout(sample)
    yield Linear(units, grower, 1, root), units.tree(grower.finish(root, sample), sample)
    reached = 1
    while reached < max_leaves and len(units.columns):
        budget = min(2 * reached, max_leaves)
        for n_leaves in sorted({(reached + budget + 1) // 2, budget}):
            root = grower.improve(root, sample, n_leaves)
        yield Linear(units, grower, budget, root), units.tree(grower.finish(root, sample), sample)
        if len(root.leaves) <= reached:
            return
        reached = budget
