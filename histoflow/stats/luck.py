"""What a score looks like when nothing is behind it. On few patients a bootstrap interval cannot show that."""

from collections.abc import Callable

import numpy as np

from histoflow.stats.metrics import calibration_error, reliability

_MANY_CASES = 2000


def shuffled_p(score: Callable[[np.ndarray], float], cases: int) -> float:
    """How often shuffled labels score at least as high. `score` takes the order of the labels."""
    rng, observed = np.random.default_rng(0), score(np.arange(cases))
    shuffled = np.array([score(rng.permutation(cases)) for _ in range(_draws(cases))])
    return float((1 + (shuffled >= observed - 1e-12).sum()) / (1 + len(shuffled)))


def ece_by_luck(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The calibration error that these probabilities would stay under 39 times in 40 if they were exactly true."""
    rng, weights = np.random.default_rng(0), np.ones((1, len(truth)))
    bins, stated, _ = reliability(truth, probabilities)
    outcomes = (rng.random(len(truth)) < stated for _ in range(_draws(len(truth))))
    return float(np.percentile([calibration_error(bins, stated, happened, weights) for happened in outcomes], 97.5))


def _draws(cases: int) -> int:
    return 999 if cases < _MANY_CASES else 199
