"""Propose splits of a leaf, place a split's threshold, and thin an oblique split."""

from __future__ import annotations

import numpy as np

from postgame.analysis._surrogate.draft import Node, Sample
from postgame.store.spaces import Array

_N_BINS = 16
_MAX_ROWS = 16_384


def min_rows(sample: Sample) -> int:
    """The fewest rows that a leaf may hold."""
    return min(2 * len(sample.x), 20)


def propose_gates(sample: Sample, coefficients: Array, directions: Array) -> list[Array]:
    """The best cut along each of (direction, feature) ``directions``, most promising first.

    A cut is judged by what one Newton step on each side would gain, from binned Gram matrices.
    """
    scores = coefficients @ sample.x
    mean = sample.link.mean(scores)
    # Saturated rows keep some curvature, or a side that holds only those would look a sure win.
    curvature = (sample.link.curvature(scores, mean).mean(axis=0) + 0.05) * sample.weights
    rows = np.vstack([sample.x * curvature, (mean - sample.y) * sample.weights]).T
    cuts = []
    for direction in directions:
        gain, threshold = _scan(direction @ sample.x[:-1], rows, sample)
        if gain > 0:
            cuts.append((gain, np.append(direction, -threshold)))
    return [gate for _, gate in sorted(cuts, key=lambda cut: -cut[0])]


def _scan(position: Array, rows: Array, sample: Sample) -> tuple[float, float]:
    order = np.argsort(position)
    position, least, n_columns = position[order], min_rows(sample), len(sample.x)
    marks = position[np.linspace(least - 1, len(order) - least, _N_BINS + 1).astype(int)]
    ends = np.unique([np.searchsorted(position, marks, side) for side in ("left", "right")])
    ends = ends[(ends >= least) & (ends <= len(order) - least)]
    ends = ends[np.diff(ends, prepend=-1) > 1]
    if not len(ends):
        return 0.0, 0.0
    rows, x = rows[order], sample.x.T[order]
    bins = zip([0, *ends], [*ends, len(order)], strict=True)
    sums = np.cumsum([x[a:b].T @ rows[a:b] for a, b in bins], axis=0)
    sides = np.stack([sums[:-1], sums[-1] - sums[:-1]])
    hessians, gradients = sides[..., :n_columns], sides[..., n_columns:]
    ridge = 1e-6 * sample.weights.sum() * np.eye(n_columns)
    gains = (gradients * np.linalg.solve(hessians + ridge, gradients)).sum(axis=(0, 2, 3))
    end = ends[gains.argmax()]
    return float(gains.max()), float(position[end - 1] + position[end]) / 2


def bend_directions(sample: Sample, coefficients: Array) -> Array:
    """Where a leaf's error bends most: its principal Hessian directions (Li, 1992)."""
    x = sample.x[:-1] - sample.x[:-1].mean(axis=1, keepdims=True)
    variances, axes = np.linalg.eigh(x @ x.T / len(sample))
    whiten = axes / np.sqrt(np.maximum(variances, 0) + 1e-6)
    z = whiten.T @ x
    errors = (sample.link.mean(coefficients @ sample.x) - sample.y) * sample.weights
    bends = [(z * error) @ z.T for error in errors]
    _, directions = np.linalg.eigh(sum(bend @ bend for bend in bends))
    return np.asarray((whiten @ directions[:, -2:]).T)


def settle_gate(
    node: Node, sample: Sample, *, max_terms: int | None = None, slack: float = 0
) -> None:
    """Move a split to its best threshold, given the subtrees below it.

    With ``max_terms``, also drop features from it until that many are left, and then for as long
    as the error grows by no more than ``slack``.
    """
    assert node.gate is not None
    slack *= min(1.0, _MAX_ROWS / max(len(sample), 1))
    sample = sample.head(_MAX_ROWS)
    left, right = node.children
    saving = right.errors(sample) - left.errors(sample)
    gate, gain = _best_threshold(node.gate, sample, saving)
    floor = gain - slack
    while max_terms is not None and (n_terms := np.count_nonzero(gate[:-1])) > 1:
        options = [_best_threshold(thin, sample, saving) for thin in _thinner(gate, sample)]
        thin, gain = max(options, key=lambda option: option[1])
        if n_terms <= max_terms and gain < floor:
            break
        gate = thin
    node.gate = gate


def _thinner(gate: Array, sample: Sample) -> list[Array]:
    """The gate less each of its three weakest features, with and without others standing in."""
    used = np.flatnonzero(gate[:-1])
    x = sample.x[used]
    covariance = np.cov(x, bias=True) if len(sample) > 1 else np.eye(len(used))
    inverse = np.linalg.inv(covariance + 1e-9 * np.eye(len(used)))
    gates = []
    for j in np.argsort(np.square(gate[used]) / inverse.diagonal())[: 3 if len(used) < 9 else 1]:
        for shift in (inverse[j] / inverse[j, j], np.arange(len(used)) == j):
            gates.append(gate.copy())
            gates[-1][used] -= gate[used[j]] * shift
            gates[-1][used[j]] = 0
    return gates


def _best_threshold(gate: Array, sample: Sample, saving: Array) -> tuple[Array, float]:
    """The parallel gate that sends left the rows with the largest total ``saving``."""
    position, least = gate[:-1] @ sample.x[:-1], min_rows(sample)
    order = np.argsort(position)
    position, totals = position[order], np.cumsum(saving[order])
    ends = np.flatnonzero(np.diff(position) > 1e-9) + 1
    ends = ends[(ends >= least) & (ends <= len(order) - least)]
    if not len(ends):
        return gate, float(saving[gate @ sample.x <= 0].sum())
    best = ends[totals[ends - 1] == totals[ends - 1].max()]
    end = best[len(best) // 2]
    return np.append(gate[:-1], -(position[end - 1] + position[end]) / 2), float(totals[end - 1])
