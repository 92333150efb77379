"""What a model says about some cases, and how members' answers become an ensemble's. Arrays have a row a case."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from histoflow.stats.calibration import RiskCut, Scaling, Spread
from histoflow.stats.metrics import predicted_classes


class Answer(NamedTuple):
    """For one target. One that is read back from a file may have only `values` and `called`."""

    values: np.ndarray
    """A probability for each class, the estimate of a number, or a risk."""
    called: np.ndarray | None = None
    """The predicted class's number."""
    bounds: np.ndarray | None = None
    """Whether each class reaches the conformal limit, or the two ends of a number's interval."""
    uncalibrated: np.ndarray | None = None
    embeddings: np.ndarray | None = None

    @property
    def sets(self) -> np.ndarray | None:
        """Prediction sets. One is never empty, and never contradicts the call or the ranking."""
        if self.bounds is None or self.called is None:
            return None
        classes = np.arange(self.values.shape[1])
        return self.bounds | (classes == self.called[:, None]) | (classes == self.values.argmax(axis=1)[:, None])

    def rows(self, places: Sequence[int]) -> "Answer":
        return Answer._make(None if part is None else part[list(places)] for part in self)


class Answers(NamedTuple):
    targets: list[Answer]
    novelty: np.ndarray
    """Above 1, the features are unlike the training patients'."""
    unusual_covariates: np.ndarray

    @property
    def out_of_distribution(self) -> np.ndarray:
        return (self.novelty > 1) | self.unusual_covariates


def calibrated(outputs: np.ndarray, calibration: Scaling, embeddings: np.ndarray | None = None) -> Answer:
    if isinstance(calibration, RiskCut):
        return Answer(outputs - calibration.median, embeddings=embeddings)
    if isinstance(calibration, Spread):
        estimates = calibration.estimates(outputs)
        return Answer(estimates, bounds=calibration.bounds(estimates), embeddings=embeddings)
    probabilities = calibration.probabilities(outputs)
    return Answer(probabilities, None, calibration.bounds(probabilities), np.exp(outputs), embeddings)


def stacked(answers: Sequence[Answers]) -> Answers:
    by_target, novelty, unusual = zip(*answers, strict=True)
    targets = [
        Answer._make(None if parts[0] is None else np.concatenate(parts) for parts in zip(*own, strict=True))
        for own in zip(*by_target, strict=True)
    ]
    return Answers(targets, np.concatenate(novelty), np.concatenate(unusual))


def combined(members: Sequence[Answers], weights: Sequence[float], thresholds: Sequence[float]) -> Answers:
    """Values and novelty are means. Sets and intervals are unions, which keep each member's coverage."""
    by_target, novelty, unusual = zip(*members, strict=True)
    targets = [
        _combined(own, weights, threshold)
        for own, threshold in zip(zip(*by_target, strict=True), thresholds, strict=True)
    ]
    return Answers(targets, np.average(novelty, axis=0, weights=weights), np.any(unusual, axis=0))


def _combined(members: Sequence[Answer], weights: Sequence[float], threshold: float) -> Answer:
    values, _, bounds, uncalibrated, embeddings = zip(*members, strict=True)
    mean = np.average(values, axis=0, weights=weights)
    joined = None if embeddings[0] is None else np.concatenate(embeddings, axis=1)
    if bounds[0] is None:
        return Answer(mean, embeddings=joined)
    if uncalibrated[0] is None:
        ends = np.min(bounds, axis=0)[:, 0], np.max(bounds, axis=0)[:, 1]
        return Answer(mean, bounds=np.stack(ends, axis=1), embeddings=joined)
    before = np.average(uncalibrated, axis=0, weights=weights)
    return Answer(mean, predicted_classes(mean, threshold), np.any(bounds, axis=0), before, joined)
