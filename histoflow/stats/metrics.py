"""Classification metrics under many weightings of the same cases at once.

A bootstrap draw is a row of `weights` that counts how often each case was drawn, so scores are sorted once for all
draws. Each metric returns a value per row, NaN where it is undefined.
"""

from collections.abc import Sequence

import numpy as np

Values = dict[str, np.ndarray]


def predicted_classes(probabilities: np.ndarray, threshold: float = 0.5) -> np.ndarray:
    """The likeliest class; of two, the second when it reaches the threshold."""
    if probabilities.shape[1] == 2:
        return (probabilities[:, 1] >= threshold).astype(int)
    return probabilities.argmax(axis=1)


def classification_metrics(
    truth: np.ndarray, probabilities: np.ndarray, predicted: np.ndarray, classes: Sequence[str], weights: np.ndarray
) -> Values:
    """Of two classes the second is positive. Of more, AUROC, AUPRC and F1 are means over the classes present."""
    per_class = [_class_metrics(truth == k, probabilities[:, k], predicted == k, weights) for k in range(len(classes))]
    recalls = np.stack([scores["sensitivity"] for scores in per_class])
    losses = -np.log(np.maximum(probabilities[np.arange(len(truth)), truth], np.finfo(float).eps))
    overall = {
        "accuracy": _ratio(weights @ (truth == predicted), weights.sum(axis=1)),
        "balanced_accuracy": np.where((~np.isnan(recalls)).sum(axis=0) > 1, defined_mean(recalls), np.nan),
        "log_loss": _ratio(weights @ losses, weights.sum(axis=1)),
    }
    if len(classes) == 2:
        return per_class[1] | overall
    macro = {
        name: defined_mean(np.where(np.isnan(recalls), np.nan, np.stack([scores[name] for scores in per_class])))
        for name in ("auroc", "auprc", "f1")
    }
    return (
        macro
        | overall
        | {f"auroc_class_{name}": scores["auroc"] for name, scores in zip(classes, per_class, strict=True)}
    )


def auroc(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The plain, or macro, AUROC with no resampling."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    once = np.ones((1, len(truth)))
    return float(
        defined_mean(np.stack([ranking_metrics(truth == k, probabilities[:, k], once)["auroc"] for k in classes]))[0]
    )


def ranking_metrics(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Values:
    """AUROC, with ties counted as half, and AUPRC as average precision."""
    _, hits, alarms = counts_by_threshold(positive, scores, weights)
    new_hits, new_alarms = np.diff(hits, prepend=0), np.diff(alarms, prepend=0)
    positives, negatives = hits[:, -1], alarms[:, -1]
    precision = hits / np.maximum(hits + alarms, 1)
    return {
        "auroc": _ratio((new_alarms * (hits - new_hits / 2)).sum(axis=1), positives * negatives),
        "auprc": _ratio((new_hits * precision).sum(axis=1), positives * (negatives > 0)),
    }


def counts_by_threshold(
    positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score from the highest down, and the true and false positives at or above it."""
    order = np.argsort(-scores, kind="stable")
    last_of_tie = np.append(np.flatnonzero(np.diff(scores[order])), len(order) - 1)
    ordered = weights[:, order]
    hits = np.cumsum(ordered * positive[order], axis=1)[:, last_of_tie]
    return scores[order][last_of_tie], hits, np.cumsum(ordered, axis=1)[:, last_of_tie] - hits


def youden_threshold(positive: np.ndarray, scores: np.ndarray) -> float:
    """Where sensitivity + specificity is highest, midway between two neighbouring scores."""
    levels, hits, alarms = counts_by_threshold(positive, scores, np.ones((1, len(scores))))
    index = hits[0] / hits[0, -1] - alarms[0] / alarms[0, -1]
    tied = np.flatnonzero(index >= index.max() - 1e-12)
    best = tied[len(tied) // 2]
    return float(levels[best : best + 2].mean())


def defined_mean(values: np.ndarray) -> np.ndarray:
    return _ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


def _class_metrics(positive: np.ndarray, scores: np.ndarray, called: np.ndarray, weights: np.ndarray) -> Values:
    hits, positives, calls = weights @ (positive & called), weights @ positive, weights @ called
    return ranking_metrics(positive, scores, weights) | {
        "sensitivity": _ratio(hits, positives),
        "specificity": _ratio(weights @ (~positive & ~called), weights @ ~positive),
        "precision": _ratio(hits, calls),
        "f1": _ratio(2 * hits, positives + calls),
    }


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)
