"""Metrics for a predicted number, under many weightings of the same cases at once, as in `metrics`."""

import numpy as np

from histoflow.stats.metrics import Values, ratio, weighted_mean


def regression_metrics(truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> Values:
    return {
        "mae": weighted_mean(np.abs(truth - estimates), weights),
        "rmse": np.sqrt(weighted_mean((truth - estimates) ** 2, weights)),
        "r2": r_squared(truth, estimates, weights),
        "pearson": _correlation(truth, estimates, weights),
        "spearman": _correlation(_ranks(truth, weights), _ranks(estimates, weights), weights),
    }


def r_squared(truth: np.ndarray, estimates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return 1 - ratio(weights @ (truth - estimates) ** 2, (weights * _centred(truth, weights) ** 2).sum(axis=1))


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    a, b = _centred(first, weights), _centred(second, weights)
    return ratio((weights * a * b).sum(axis=1), np.sqrt((weights * a**2).sum(axis=1) * (weights * b**2).sum(axis=1)))


def _centred(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    # Measured from a drawn case first, so that a draw of equal values gives exact zeros and not rounding noise.
    values = np.broadcast_to(values, weights.shape)
    values = values - np.take_along_axis(values, weights.argmax(axis=1)[:, None], axis=1)
    return values - ratio((weights * values).sum(axis=1), weights.sum(axis=1))[:, None]


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Within each draw, with ties sharing their mean rank."""
    _, levels, counts = np.unique(values, return_inverse=True, return_counts=True)
    drawn = np.add.reduceat(weights[:, np.argsort(levels)], np.cumsum(counts) - counts, axis=1)
    return (np.cumsum(drawn, axis=1) - drawn / 2)[:, levels]
