"""Classification metrics under many weightings of the same cases at once.

A bootstrap draw is a row of `weights` that counts how often each case was drawn, so scores are sorted once for all
draws. Each metric returns a value per row, NaN where it is undefined.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

Values = dict[str, np.ndarray]
BINS = 10
TOP_K = (2, 3, 5)
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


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
    sizes = np.stack([weights @ (truth == k) for k in range(len(classes))])
    present = {
        name: np.where(sizes > 0, np.stack([scores[name] for scores in per_class]), np.nan)
        for name in ("auroc", "auprc", "f1")
    }
    by_size = {
        name: ratio(np.where(sizes > 0, sizes * own, 0).sum(axis=0), sizes.sum(axis=0)) for name, own in present.items()
    }
    accuracy, cases = weighted_mean(truth == predicted, weights), weights.sum(axis=1)
    by_chance = sum(size * (weights @ (predicted == k)) for k, size in enumerate(sizes)) / cases**2
    overall = {
        "accuracy": accuracy,
        "kappa": ratio(accuracy - by_chance, np.round(1 - by_chance, 12)),
        "balanced_accuracy": np.where((sizes > 0).sum(axis=0) > 1, defined_mean(recalls), np.nan),
        "f1_weighted": by_size["f1"],
    }
    if len(classes) == 2:
        ranking = {name: per_class[1][name] for name in ("auroc", "auprc", "sensitivity", "specificity")}
        calls = {
            "ppv": per_class[1]["precision"],
            "npv": ratio(weights @ ((truth == 0) & (predicted == 0)), weights @ (predicted == 0)),
            "ruled_out": weighted_mean(predicted == 0, weights),
        }
        return ranking | calls | per_class[1] | {"f1_macro": defined_mean(present["f1"])} | overall
    places = (ranked_classes(probabilities) == truth[:, None]).argmax(axis=1)
    return (
        {name: defined_mean(own) for name, own in present.items()}
        | overall
        | {"auroc_weighted": by_size["auroc"]}
        | {f"top{k}_accuracy": weighted_mean(places < k, weights) for k in TOP_K if k < len(classes)}
        | {f"auroc_class_{name}": scores["auroc"] for name, scores in zip(classes, per_class, strict=True)}
    )


def probability_metrics(truth: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> Values:
    """How true the probabilities themselves are. Brier's score is of the positive class, or summed over more."""
    squares = ((probabilities - (truth[:, None] == np.arange(probabilities.shape[1]))) ** 2).sum(axis=1)
    return {
        "log_loss": weighted_mean(log_losses(truth, probabilities), weights),
        "brier": weighted_mean(squares / (2 if probabilities.shape[1] == 2 else 1), weights),
        "ece": calibration_error(*reliability(truth, probabilities), weights),
    }


def calibration_error(bins: np.ndarray, stated: np.ndarray, happened: np.ndarray, weights: np.ndarray) -> np.ndarray:
    gaps = weights @ ((bins[:, None] == np.arange(BINS)) * (stated - happened)[:, None])
    return ratio(np.abs(gaps).sum(axis=1), weights.sum(axis=1))


def reliability(truth: np.ndarray, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each case's bin, probability and outcome: for the positive class of two, or the likeliest of more."""
    about = np.ones(len(truth), int) if probabilities.shape[1] == 2 else probabilities.argmax(axis=1)
    stated = probabilities[np.arange(len(truth)), about]
    return np.searchsorted(np.linspace(0, 1, BINS + 1)[1:-1], stated), stated, truth == about


def log_losses(truth: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probabilities[np.arange(len(truth)), truth], np.finfo(float).eps))


def ranked_classes(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(-probabilities, axis=-1, kind="stable")


def auroc(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """With no resampling."""
    return float(macro_auroc(truth, probabilities, np.ones((1, len(truth))))[0])


def macro_auroc(truth: np.ndarray, probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of two classes, the plain AUROC."""
    classes = [1] if probabilities.shape[1] == 2 else range(probabilities.shape[1])
    return defined_mean(np.stack([binary_auroc(truth == k, probabilities[:, k], weights) for k in classes]))


def ranking_metrics(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> Values:
    """AUROC, and AUPRC as average precision."""
    _, hits, alarms = counts_by_threshold(positive, scores, weights)
    precision = hits / np.maximum(hits + alarms, 1)
    return {
        "auroc": binary_auroc(positive, scores, weights),
        "auprc": ratio((np.diff(hits, prepend=0) * precision).sum(axis=1), hits[:, -1] * (alarms[:, -1] > 0)),
    }


def binary_auroc(positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The share of pairs in which the positive case scores higher, with ties counted as half."""
    order = np.argsort(scores)
    ours, others = order[positive[order]], order[~positive[order]]
    ends = [np.searchsorted(scores[others], scores[ours], side) for side in _SIDES]
    wins = pair_weights(weights, ours, others, *ends[: 1 if np.array_equal(*ends) else 2]).mean(axis=0)
    return ratio(wins, (weights @ positive) * (weights @ ~positive))


def pair_weights(weights: np.ndarray, ours: np.ndarray, others: np.ndarray, *ends: np.ndarray) -> np.ndarray:
    """(ends, draws): the summed weight of all pairs of a case `ours[i]` with one of the first `end[i]` of `others`."""
    running, own = np.zeros((len(weights), len(others) + 1)), weights.take(ours, axis=1)
    np.cumsum(weights.take(others, axis=1), axis=1, out=running[:, 1:])
    return np.array([np.vecdot(own, running.take(end, axis=1)) for end in ends])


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


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return ratio(weights @ values, weights.sum(axis=1))


def defined_mean(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


def _class_metrics(positive: np.ndarray, scores: np.ndarray, called: np.ndarray, weights: np.ndarray) -> Values:
    hits, positives, calls = weights @ (positive & called), weights @ positive, weights @ called
    return ranking_metrics(positive, scores, weights) | {
        "sensitivity": ratio(hits, positives),
        "specificity": ratio(weights @ (~positive & ~called), weights @ ~positive),
        "precision": ratio(hits, calls),
        "f1": ratio(2 * hits, positives + calls),
    }


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.full(np.shape(numerator), np.nan), where=denominator > 0)
