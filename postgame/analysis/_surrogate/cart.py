"""scikit-learn's CART, one tree for each depth."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from postgame.analysis._surrogate.actions import Continuous
from postgame.analysis._surrogate.examples import Examples
from postgame.analysis._surrogate.tree import Formula, Leaf, Split, Tree
from postgame.store.spaces import Array


@dataclass(frozen=True, eq=False)
class Cart:
    """Fits trees of one depth. ``blank`` is any tree of the same features and actions."""

    blank: Tree
    depth: int
    seed: int

    @property
    def name(self) -> str:
        return f"CART, depth {self.depth}"

    def fit(self, examples: Examples, weights: Array) -> Tree:
        # The squared error of one-hot choices is the Gini impurity, so one estimator serves all.
        model = DecisionTreeRegressor(max_depth=self.depth, random_state=self.seed)
        model.fit(examples.matrix, self.blank.actions.targets(examples.labels), weights)
        return replace(self.blank, root=self._node(model.tree_, 0))

    def _node(self, arrays: Any, i: int) -> Split | Leaf:
        actions = self.blank.actions
        if arrays.children_left[i] < 0:
            scores = arrays.value[i, :, 0]
            if isinstance(actions, Continuous):
                scores = actions.centre + actions.scale * scores
            return Leaf.constant(actions, scores, 0.0)
        left, right = (
            self._node(arrays, c[i]) for c in (arrays.children_left, arrays.children_right)
        )
        test = Formula(0.0, ((int(arrays.feature[i]), 1.0),))
        return Split(test, float(arrays.threshold[i]), left, right, 0.0)


def cart_trees(
    blank: Tree, examples: Examples, depths: Sequence[int], rng: np.random.Generator
) -> Iterator[tuple[Cart, Tree]]:
    """For each depth, its fitter and its tree."""
    seed = int(rng.integers(2**31))
    for depth in sorted(set(depths)):
        cart = Cart(blank, depth, seed)
        yield cart, cart.fit(examples, np.ones(len(examples)))
