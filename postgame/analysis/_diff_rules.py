"""Short rules for where two policies disagree."""

from __future__ import annotations

from typing import Any

import numpy as np
import polars as pl
from sklearn.tree import DecisionTreeClassifier

from postgame.analysis._features import Features
from postgame.store.spaces import Array

_DEPTH, _MOST_RULES = 3, 3
_SMALLEST_LEAF = 0.01
_MIN_STATES = 10
_SCHEMA = {"rule": pl.String, **dict.fromkeys(("coverage", "precision", "base_rate"), pl.Float64)}


def disagreement_rules(states: Features, differs: Array, episodes: Array) -> pl.DataFrame:
    """The leaves of a shallow tree that gather disagreements, scored on held-out episodes.

    ``coverage`` is the share of all disagreements that a rule catches, ``precision`` the share of
    its states that are disagreements, and ``base_rate`` that share among all states.
    """
    distinct, positions = np.unique(episodes, return_inverse=True)
    held_out = (positions if len(distinct) >= 6 else np.arange(len(states))) % 3 == 0
    rules = []
    if all(0 < differs[part].sum() < part.sum() for part in (held_out, ~held_out)):
        tree = DecisionTreeClassifier(
            max_depth=_DEPTH,
            min_samples_leaf=_SMALLEST_LEAF,
            min_impurity_decrease=0.02 * differs.var(),
            random_state=0,
        ).fit(states.matrix[~held_out], differs[~held_out])
        leaves, truth = tree.apply(states.matrix[held_out]), differs[held_out]
        base_rate = truth.mean()
        for leaf, bounds in _leaves(tree.tree_, 0, {}).items():
            caught = truth[leaves == leaf]
            chance = 3 * np.sqrt(base_rate * (1 - base_rate) / max(len(caught), 1))
            if len(caught) >= _MIN_STATES and caught.mean() > base_rate + chance:
                text = " and ".join(
                    _condition(states.names[j], *pair) for j, pair in bounds.items()
                )
                rules.append((text, caught.sum() / truth.sum(), caught.mean(), base_rate))
    table = pl.DataFrame(rules, _SCHEMA, orient="row")
    return table.sort(pl.col("coverage") * pl.col("precision"), descending=True).head(_MOST_RULES)


def _leaves(
    tree: Any, node: int, bounds: dict[int, tuple[float, float]]
) -> dict[int, dict[int, tuple[float, float]]]:
    """For each leaf below ``node``, the range that its path leaves to each feature."""
    if tree.children_left[node] < 0:
        return {node: bounds}
    feature, threshold = tree.feature[node], tree.threshold[node]
    low, high = bounds.get(feature, (-np.inf, np.inf))
    left = _leaves(tree, tree.children_left[node], bounds | {feature: (low, threshold)})
    return left | _leaves(tree, tree.children_right[node], bounds | {feature: (threshold, high)})


def _condition(name: str, low: float, high: float) -> str:
    if np.isinf(high):
        return f"{name} > {low:.4g}"
    return f"{name} ≤ {high:.4g}" if np.isinf(low) else f"{low:.4g} < {name} ≤ {high:.4g}"
