"""Grow a linear model tree leaf by leaf, refining the whole of it as it grows."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace

import numpy as np

from postgame.analysis._surrogate.anneal import anneal
from postgame.analysis._surrogate.draft import Node, Sample
from postgame.analysis._surrogate.leaves import fit_leaf, thin_leaf
from postgame.analysis._surrogate.splits import (
    bend_directions,
    min_rows,
    propose_gates,
    settle_gate,
)
from postgame.store.spaces import Array

_MAX_DEPTH = 16
_SEARCH_ROWS = 3_072
_N_STARTS = 3
# Shares of the tree's error, and of the actions' variance, that a split or one of its terms has
# to save to be worth reading.
_RELATIVE_SLACK = 0.003
_ABSOLUTE_SLACK = 1e-6


@dataclass(frozen=True, eq=False)
class _Offer:
    """A way to split ``leaf``, and the error that it saves."""

    gain: float
    leaf: Node
    split: Node
    sample: Sample
    ancestors: tuple[Array, ...]


@dataclass(frozen=True)
class Grower:
    """The steps of fitting. None of them changes the tree that it is given."""

    oblique: bool
    max_terms: int

    def sprout(self, sample: Sample) -> Node:
        """A tree of one leaf."""
        start = np.zeros((len(sample.y), len(sample.x)))
        return Node(fit_leaf(sample, start, n_steps=20))

    def improve(self, root: Node, sample: Sample, n_leaves: int) -> Node:
        """Grow towards ``n_leaves``, refine, and drop the splits that no longer pay."""
        tree = self.prune(self.refine(self.grow(root, sample, n_leaves), sample), sample)
        if self.oblique and len(tree.leaves) <= len(root.leaves) < n_leaves:
            # A split on many features can lose all its gain when it is thinned to a few.
            upright = replace(self, oblique=False).improve(root, sample, n_leaves)
            return min(tree, upright, key=lambda one: one.errors(sample).sum())
        return tree

    def grow(self, root: Node, sample: Sample, n_leaves: int) -> Node:
        """Split the leaf that gains most, until there are ``n_leaves`` or no split pays."""
        root = copy.deepcopy(root)
        slack = _slack(root, sample)
        offers = self._offers(root, sample, ()) if len(root.leaves) < n_leaves else []
        for n_after in range(len(root.leaves) + 1, n_leaves + 1):
            best = max(offers, key=lambda offer: offer.gain, default=None)
            if best is None or best.gain <= slack:
                break
            offers.remove(best)
            best.leaf.become(best.split)
            if n_after < n_leaves:
                offers += self._offers(best.leaf, best.sample, best.ancestors)
        return root

    def _offers(self, node: Node, sample: Sample, ancestors: tuple[Array, ...]) -> list[_Offer]:
        if node.gate is not None:
            sides = zip(node.children, node.sides(sample), strict=True)
            path = (*ancestors, node.gate[:-1])
            return [offer for child, side in sides for offer in self._offers(child, side, path)]
        if len(ancestors) >= _MAX_DEPTH or len(sample) < 2 * min_rows(sample):
            return []
        node.coefficients = fit_leaf(sample, node.coefficients)
        splits = self._splits(node.coefficients, sample.head(_SEARCH_ROWS), ancestors)
        if not splits:
            return []
        judge = sample.head(4 * _SEARCH_ROWS)
        split = min(splits, key=lambda split: split.errors(judge).sum())
        _polish(split, judge)
        error = sample.errors(node.coefficients).sum()
        gain = error - split.errors(sample).sum() - _noise(error, sample)
        return [_Offer(gain, node, split, sample, ancestors)]

    def _splits(self, start: Array, sample: Sample, ancestors: tuple[Array, ...]) -> list[Node]:
        """Two-leaf trees from several starting cuts."""
        gates = propose_gates(sample, start, np.eye(len(sample.x) - 1))[:_N_STARTS]
        if self.oblique:
            directions = np.vstack([bend_directions(sample, start), *ancestors[-2:]])
            gates += propose_gates(sample, start, directions)[:1]
        splits = []
        for gate in gates:
            split = Node(start, gate)
            split.children = tuple(Node(fit_leaf(s, start, n_steps=3)) for s in split.sides(sample))
            splits.append(split)
            if self.oblique:
                splits.append(copy.deepcopy(split))
                anneal(splits[-1], sample, n_steps=40, blur=0.25, dense=True)
        return splits

    def refine(self, root: Node, sample: Sample) -> Node:
        """Move all splits and leaves together, if that helps, and thin the splits."""
        annealed, kept = copy.deepcopy(root), copy.deepcopy(root)
        anneal(annealed, sample, n_steps=300, blur=0.2, dense=self.oblique)
        for tree in (annealed, kept):
            _polish(tree, sample)
        best = min(kept, annealed, key=lambda tree: tree.errors(sample).sum())
        if not self.oblique:
            return best
        _polish(best, sample, self.max_terms, _slack(best, sample))
        annealed = copy.deepcopy(best)
        anneal(annealed, sample, n_steps=100, blur=0.06)
        _polish(annealed, sample)
        return min(best, annealed, key=lambda tree: tree.errors(sample).sum())

    def prune(self, root: Node, sample: Sample) -> Node:
        """Merge the subtrees that one leaf would fit as well."""
        root = copy.deepcopy(root)
        slack = _slack(root, sample)
        for node, rows in reversed(list(root.route(sample))):
            if not node.children:
                continue
            sizes = [len(side) for side in node.sides(rows)]
            larger = node.children[int(np.argmax(sizes))]
            if min(sizes) < min_rows(rows) // 2:
                node.become(larger)
            elif len(node.leaves) == 2:
                merged = fit_leaf(rows, larger.coefficients, n_steps=10)
                error = rows.errors(merged).sum()
                if error - node.errors(rows).sum() <= slack + _noise(error, rows):
                    node.become(Node(merged))
        return root

    def finish(self, root: Node, sample: Sample) -> Node:
        """Thin the leaves."""
        root = copy.deepcopy(root)
        for node, rows in root.route(sample):
            if not node.children:
                dense = fit_leaf(rows, node.coefficients)
                node.coefficients = thin_leaf(rows, dense, self.max_terms)
        return root


def _polish(root: Node, sample: Sample, max_terms: int | None = None, slack: float = 0) -> None:
    """Settle each split from the root down, and refit the leaves."""
    for node, rows in root.route(sample):
        if node.children:
            settle_gate(node, rows, max_terms=max_terms, slack=slack)
        elif len(rows) >= min_rows(rows):
            node.coefficients = fit_leaf(rows, node.coefficients, n_steps=3)


def _slack(root: Node, sample: Sample) -> float:
    error = root.errors(sample).sum()
    share = _RELATIVE_SLACK * min(1.0, 16 / len(root.leaves))
    return float(share * error + _ABSOLUTE_SLACK * sample.weights.sum())


def _noise(error: float, sample: Sample) -> float:
    """What a split would gain on pure noise, by the Bayesian information criterion."""
    return float(min(error / len(sample) * (len(sample.x) + 2) * np.log(len(sample)), error / 2))
