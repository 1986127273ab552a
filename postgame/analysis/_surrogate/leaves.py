"""Fit one leaf's linear scores, and thin them to the terms that matter."""

from __future__ import annotations

import numpy as np

from postgame.analysis._surrogate.draft import Sample
from postgame.store.spaces import Array

_MAX_ROWS = 8_192
_MAX_HALVINGS = 12
_CONVERGED = 1e-4
_RIDGE_PER_ERROR = 2e-5
# Dropped terms may add this share of the leaf's error, and this much of the actions' variance.
_RELATIVE_SLACK = 0.02
_ABSOLUTE_SLACK = 1e-7


def fit_leaf(sample: Sample, start: Array, *, n_steps: int = 6, sparse: bool = False) -> Array:
    """Damped Newton steps from ``start``. With ``sparse``, its zero coefficients stay zero."""
    sample = sample.head(_MAX_ROWS)
    x, y, weights, link = sample.x, sample.y, sample.weights, sample.link
    if not weights.sum() > 0:
        return start
    free = start != 0 if sparse else np.ones(start.shape, bool)
    free[:, -1] = True
    ridge = _ridge(sample, start)

    def objective(coefficients: Array) -> tuple[float, Array]:
        scores = coefficients @ x
        penalty = ridge / 2 * np.square(coefficients).sum()
        return float(link.loss(scores, y) @ weights + penalty), scores

    coefficients, (loss, scores) = start, objective(start)
    for _ in range(n_steps):
        mean = link.mean(scores)
        gradient = (((mean - y) * weights) @ x.T + ridge * coefficients) * free
        hessians = _hessians(sample, link.curvature(scores, mean), ridge)
        hessians = np.where(free[:, :, None] & free[:, None, :], hessians, np.eye(len(x)))
        step = np.linalg.solve(hessians, gradient[..., None])[..., 0]
        for _ in range(_MAX_HALVINGS):
            new_loss, scores = objective(coefficients - step)
            if new_loss <= loss:
                break
            step = step / 3
        else:
            break
        coefficients, gain, loss = coefficients - step, loss - new_loss, new_loss
        if gain <= _CONVERGED * abs(loss):
            break
    return coefficients


def _ridge(sample: Sample, coefficients: Array) -> float:
    """It vanishes with the error, so it tames poor fits and leaves exact ones exact."""
    error = sample.errors(coefficients).sum() / len(sample.y)
    return float(sample.link.ridge * sample.weights.sum() + _RIDGE_PER_ERROR * error)


def _hessians(sample: Sample, curvature: Array, ridge: float) -> Array:
    x = sample.x
    grams = np.stack([(x * row) @ x.T for row in curvature * sample.weights])
    return np.asarray(grams + ridge * np.eye(len(x)))


def thin_leaf(sample: Sample, coefficients: Array, max_terms: int) -> Array:
    """Keep at most ``max_terms`` features per action component, and fewer where little is lost."""
    sample = sample.head(_MAX_ROWS)
    if not sample.weights.sum() > 0:
        return coefficients
    link, scores = sample.link, coefficients @ sample.x
    mean = link.mean(scores)
    hessians = _hessians(sample, link.curvature(scores, mean), _ridge(sample, coefficients))
    errors = np.square(mean - sample.y) @ sample.weights
    thinned = coefficients.copy()
    for group in link.groups:
        error = errors[group].sum()
        slack = _RELATIVE_SLACK * error + _ABSOLUTE_SLACK * sample.weights.sum()
        # The Bayesian information criterion: a term that fits only noise gains less than this.
        noise = max(error / len(sample) * np.log(len(sample)), link.least_gain)
        _eliminate(thinned[group], np.linalg.inv(hessians[group]), max_terms, slack, noise)
    return fit_leaf(sample, thinned, n_steps=12, sparse=True)


def _eliminate(
    coefficients: Array, inverses: Array, max_terms: int, slack: float, noise: float
) -> None:
    """Backward elimination in place, on the loss's quadratic model (Hassibi and Stork, 1992)."""
    kept = list(range(coefficients.shape[1] - 1))
    while kept:
        variances = np.maximum(inverses[:, kept, kept], np.finfo(float).tiny)
        costs = (np.square(coefficients[:, kept]) / variances).sum(axis=0)
        cheapest = int(costs.argmin())
        if len(kept) <= max_terms and costs[cheapest] > max(slack, noise):
            return
        slack -= costs[cheapest]
        j = kept.pop(cheapest)
        column = inverses[:, :, j].copy()
        direction = column / variances[:, cheapest, None]
        coefficients -= coefficients[:, j, None] * direction
        inverses -= direction[:, :, None] * column[:, None, :]
        coefficients[:, j] = inverses[:, j, :] = inverses[:, :, j] = 0
