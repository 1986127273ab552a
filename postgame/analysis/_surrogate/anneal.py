"""Refine all splits and leaves of a tree together.

A hard split has no gradient. So each row goes right with a probability that rises smoothly
across the split, the expected error is descended, and the blur is cooled away. Splits take Adam
steps in coordinates whitened on their own rows; leaves take damped Newton steps.
"""

from __future__ import annotations

import numpy as np

from postgame.analysis._surrogate.draft import Node, Sample
from postgame.store.spaces import Array

_BATCH_SIZE = 768
_MAX_ROWS = 64 * _BATCH_SIZE
_HESSIAN_EVERY = 8
_FINAL_BLUR = 0.03
_GATE_RATE = 0.04
_LEAF_RATE = 0.25


def anneal(root: Node, sample: Sample, *, n_steps: int, blur: float, dense: bool = False) -> None:
    """Refine ``root`` in place.

    ``blur`` is the first width of a split, in standard deviations of its rows. Unless ``dense``,
    a split keeps to the features that it has.
    """
    if not root.children:
        return
    sample = sample.head(_MAX_ROWS)
    gates, leaves = _Gates(root, sample.head(8_192), dense), _Leaves(root, sample)
    arrays = [array.astype(np.float32) for array in (sample.x, sample.y, sample.weights)]
    n_batches = max(1, len(sample) // _BATCH_SIZE)
    batches = list(zip(*(np.array_split(a, n_batches, axis=-1) for a in arrays), strict=True))
    for step in range(n_steps):
        x, y, weights = batches[step % n_batches]
        progress = step / n_steps
        rightward, reach = gates.route(x, blur * (_FINAL_BLUR / blur) ** progress)
        reach *= weights / max(weights.sum(), 1e-30)
        errors = leaves.descend(x, y, reach, step, _LEAF_RATE * (1 - 0.9 * progress))
        gates.descend(x, rightward, reach * errors, step, _GATE_RATE * (1 - progress))
    gates.store()
    leaves.store()


class _Gates:
    """A gate is ``basis @ u``. All of ``u`` but its offset has length 1, which fixes the blur."""

    def __init__(self, root: Node, sample: Sample, dense: bool) -> None:
        routed = [(node, rows) for node, rows in root.route(sample) if node.children]
        self.nodes = [node for node, _ in routed]
        frames = [_frame(node, rows if len(rows) > 1 else sample, dense) for node, rows in routed]
        self.bases, self.u = (np.stack(part) for part in zip(*frames, strict=True))
        below = [[set(child.leaves) for child in node.children] for node in self.nodes]
        sides = [[[leaf in side for side in pair] for pair in below] for leaf in root.leaves]
        self.left, self.right = np.array(sides, np.float32).transpose(2, 0, 1).copy()
        self.under = self.left + self.right
        self.momentum, self.power = np.zeros_like(self.u), np.zeros((len(self.u), 1))

    def _gates(self) -> Array:
        return np.asarray((self.bases @ self.u[..., None])[..., 0])

    def route(self, x: Array, blur: float) -> tuple[Array, Array]:
        """The chance of going right, as (split, row), and of reaching a leaf, as (leaf, row)."""
        z = ((self._gates() / blur).astype(np.float32) @ x).clip(-15, 15)
        log_left = -np.log(1 + np.exp(z))
        log_reach = self.under @ log_left + self.right @ z
        return np.exp(log_left + z), np.exp(np.maximum(log_reach, -30))

    def descend(self, x: Array, rightward: Array, costs: Array, step: int, rate: float) -> None:
        slopes = self.right.T @ costs - rightward * (self.under.T @ costs)
        gradient = ((slopes @ x.T)[:, None, :] @ self.bases)[:, 0]
        normal = self.u[:, :-1]
        gradient[:, :-1] -= normal * (gradient[:, :-1] * normal).sum(axis=1, keepdims=True)
        self.momentum += 0.2 * (gradient - self.momentum)
        self.power += 0.05 * (np.square(gradient).sum(axis=1, keepdims=True) - self.power)
        scale = np.sqrt(self.power / (1 - 0.95 ** (step + 1))) + 1e-20
        self.u -= 3 * rate * self.momentum / scale
        self.u /= np.linalg.norm(self.u[:, :-1], axis=1, keepdims=True)

    def store(self) -> None:
        for node, gate in zip(self.nodes, self._gates(), strict=True):
            node.gate = gate


def _frame(node: Node, sample: Sample, dense: bool) -> tuple[Array, Array]:
    """A basis that centres and whitens a split's free features, and the split in that basis."""
    assert node.gate is not None
    x, n_columns = sample.x[:-1], len(sample.x)
    free = np.flatnonzero((node.gate[:-1] != 0) | (dense & (x.std(axis=1) > 1e-6)))
    centre = x[free].mean(axis=1)
    covariance = np.atleast_2d(np.cov(x[free], bias=True))
    variances, axes = np.linalg.eigh(covariance)
    spreads = np.sqrt(np.maximum(variances, 0) + 1e-4 * covariance.trace() + 1e-12)
    basis, u = np.zeros((n_columns, n_columns)), np.zeros(n_columns)
    basis[free, : len(free)] = axes / spreads
    basis[-1, : len(free)], basis[-1, -1] = -centre @ (axes / spreads), 1
    u[: len(free)] = node.gate[free] @ axes * spreads
    u[-1] = node.gate[-1] + node.gate[free] @ centre
    return basis, u / np.linalg.norm(u[:-1])


class _Leaves:
    """Coefficients as (output, leaf, column), with one running Hessian per leaf."""

    def __init__(self, root: Node, sample: Sample) -> None:
        self.nodes, self.link = root.leaves, sample.link
        self.coefficients = np.stack([leaf.coefficients for leaf in self.nodes], axis=1)
        n_columns = len(sample.x)
        self.hessians = self.inverses = np.zeros((len(self.nodes), n_columns, n_columns))

    def descend(self, x: Array, y: Array, reach: Array, step: int, rate: float) -> Array:
        """Take a step. Returns each leaf's squared error on each row before it."""
        shape = self.coefficients.shape
        scores = self.coefficients.reshape(-1, len(x)).astype(np.float32) @ x
        scores = scores.reshape(*shape[:2], -1)
        mean = self.link.mean(scores)
        errors = mean - y[:, None]
        ridge = self.link.ridge * reach.sum(axis=1)[:, None]
        if step % _HESSIAN_EVERY == 0:
            weights = reach * (self.link.curvature(scores, mean).max(axis=0) + 0.01)
            hessians = ((weights[:, None] * x) @ x.T).astype(float)
            self.hessians = hessians if step == 0 else (self.hessians + hessians) / 2
            damping = 1e-4 * np.trace(self.hessians, axis1=1, axis2=2) / len(x) + 1e-5
            self.inverses = np.linalg.inv(self.hessians + damping[:, None, None] * np.eye(len(x)))
        gradient = ((errors * reach).reshape(-1, x.shape[1]) @ x.T).reshape(shape)
        gradient = (gradient + ridge * self.coefficients).transpose(1, 0, 2)
        self.coefficients -= rate * (gradient @ self.inverses).transpose(1, 0, 2)
        return np.asarray(np.square(errors).sum(axis=0))

    def store(self) -> None:
        for i, leaf in enumerate(self.nodes):
            leaf.coefficients = self.coefficients[:, i].copy()
