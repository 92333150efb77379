"""95% percentile intervals from resampling patients."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from histoflow.allocator import keep_freed_memory
from histoflow.stats.metrics import Values, weighted_mean

DRAWS = 1000
_WEIGHTS_AT_ONCE = 250_000

Statistic = Callable[[np.ndarray], Values]
"""From weights (draws, cases) to a value per draw for each metric."""


class Estimate(NamedTuple):
    """All three are None for a metric that is undefined on these patients."""

    value: float | None
    low: float | None
    high: float | None


def draw_weights(count: int, seed: int, draws: int = DRAWS) -> Iterator[np.ndarray]:
    """How often each of `count` patients is drawn, a row a draw, in chunks that stay in the CPU's cache."""
    rng = np.random.default_rng(seed)
    rows = max(1, _WEIGHTS_AT_ONCE // count)
    for start in range(0, draws, rows):
        picks = rng.integers(count, size=(min(rows, draws - start), count))
        picks += count * np.arange(len(picks))[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)


def resample(statistic: Statistic, count: int, seed: int = 0, owners: np.ndarray | None = None) -> Values:
    """Each metric on the cases as they are, followed by its value in every draw.

    `owners` gives each case's patient, where `count` patients have several cases each, such as tiles.
    """
    keep_freed_memory()
    cases = count if owners is None else len(owners)
    draws = draw_weights(count, seed)
    if owners is not None and not np.array_equal(owners, np.arange(count)):
        rows = max(1, _WEIGHTS_AT_ONCE // cases)
        draws = (own[start : start + rows].take(owners, axis=1) for own in draws for start in range(0, len(own), rows))
    chunks = [statistic(np.ones((1, cases))), *map(statistic, draws)]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def resample_patients(statistic: Statistic, patient_ids: Sequence[str], seed: int = 0) -> Values:
    """`patient_ids` has each case's. The order of the cases does not decide who is drawn."""
    ids, owners = np.unique(patient_ids, return_inverse=True)
    return resample(statistic, len(ids), seed, owners)


def resample_mean(values: np.ndarray, patient_ids: Sequence[str], seed: int = 0) -> np.ndarray:
    return resample_patients(lambda weights: {"mean": weighted_mean(values, weights)}, patient_ids, seed)["mean"]


def estimate(resampled: np.ndarray) -> Estimate:
    """Draws in which the metric is undefined, such as those with one class, are left out."""
    value, draws = resampled[0], resampled[1:][~np.isnan(resampled[1:])]
    if np.isnan(value) or not len(draws):
        return Estimate(None, None, None)
    low, high = np.percentile(draws, [2.5, 97.5])
    # Resampling adds noise that raises some metrics, such as the calibration error, in nearly every draw.
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))


def estimates(resampled: Values) -> dict[str, Estimate]:
    return {name: estimate(values) for name, values in resampled.items()}


def mean_over_folds(folds: list[Values]) -> Values:
    """Folds are resampled apart and averaged draw by draw. A metric that one fold lacks has no mean."""
    return {name: np.mean([fold[name] for fold in folds], axis=0) for name in folds[0] if all(name in f for f in folds)}
