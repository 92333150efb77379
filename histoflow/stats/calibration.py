"""From a network's raw outputs to calibrated probabilities and conformal sets, or to numbers with their intervals."""

import math

import numpy as np
from scipy.special import log_softmax

from histoflow.catalog import Record
from histoflow.stats.metrics import log_losses

# A few validation patients are often all called rightly, and the likeliest temperature would then be zero. So its
# logarithm has a prior, Student's t with scale 0.5, whose heavy tails still let a barely trained network be sharpened.
_LOG_TEMPERATURES = np.linspace(-5, 5, 501)
_PENALTIES = 2 * np.log1p((_LOG_TEMPERATURES / 0.5) ** 2 / 3)


class Calibration(Record):
    """p = softmax(z / temperature + log shares), where z was learnt with every class counting equally."""

    shares: list[float]
    """Of each class among the training cases."""
    temperature: float = 1.0
    threshold: float
    """From which the second of two classes is called."""
    coverage: float
    least_probability: float = 0.0
    """A class is in the prediction set from this probability."""
    cases: int = 0
    """How many it was fitted on."""

    def probabilities(self, logs: np.ndarray) -> np.ndarray:
        return np.exp(log_softmax(logs / self.temperature + np.log(self.shares), axis=1))

    def bounds(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities >= self.least_probability


class Spread(Record):
    """The scale of a number, and how far its estimates err."""

    mean: float
    scale: float
    coverage: float
    margin: float | None = None
    """None where the validation cases were too few to promise the coverage."""
    cases: int = 0

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return self.mean + self.scale * outputs

    def bounds(self, estimates: np.ndarray) -> np.ndarray:
        return estimates + np.array([-1, 1]) * (np.inf if self.margin is None else self.margin)


class RiskCut(Record):
    """A risk is a log hazard ratio against the median training patient, and is high above 0."""

    median: float


Scaling = Calibration | Spread | RiskCut


def fit_calibration(training: np.ndarray, truth: np.ndarray, logs: np.ndarray, coverage: float) -> Calibration:
    """From the training cases' classes, and the validation cases' classes and log-probabilities."""
    counts = np.maximum(np.bincount(training, minlength=logs.shape[1]), 0.5)
    shares = (counts / counts.sum()).tolist()
    # At its own share a class is as likely as the network itself says at 0.5, so calibration moves no call.
    plain = Calibration(shares=shares, threshold=shares[1], coverage=coverage, cases=len(truth))
    candidates = [plain.model_copy(update={"temperature": math.exp(each)}) for each in _LOG_TEMPERATURES]
    losses = np.array([log_losses(truth, each.probabilities(logs)).sum() for each in candidates])
    best = candidates[np.argmin(losses + _PENALTIES)]
    cut = conformal_quantile(-best.probabilities(logs)[np.arange(len(truth)), truth], coverage)
    return best.model_copy(update={"least_probability": 0.0 if cut is None else -cut})


def fit_spread(mean: float, scale: float, truth: np.ndarray, outputs: np.ndarray, coverage: float) -> Spread:
    """From the validation cases' scaled values, and the network's outputs for them."""
    margin = conformal_quantile(scale * np.abs(truth - outputs[:, 0]), coverage)
    return Spread(mean=mean, scale=scale, coverage=coverage, margin=margin, cases=len(truth))


def conformal_quantile(scores: np.ndarray, coverage: float) -> float | None:
    """The level that a new, exchangeable score stays within with this probability. None if the scores are too few."""
    rank = math.ceil(round((len(scores) + 1) * coverage, 9))
    return float(np.sort(scores)[rank - 1]) if rank <= len(scores) else None
