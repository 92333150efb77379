"""A target as numbers to learn from, with its loss, its validation scores and its calibration."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from histoflow.cohorts.cohort import Patient
from histoflow.cohorts.targets import Target
from histoflow.nets.criteria import Criteria, Criterion
from histoflow.stats.calibration import Calibration, Spread, fit_calibration, fit_spread
from histoflow.stats.hazards import cumulative_hazard
from histoflow.training.task import class_weights, validation_scores


@dataclass(frozen=True)
class Objective:
    classes: int
    train: np.ndarray
    """Each patient's class number or scaled value; NaN where it is missing."""
    val: np.ndarray
    class_weights: list[float]
    known_share: float
    """Of the training patients. The loss is divided by it, so that a target that few have still counts in full."""
    mean: float = 0.0
    scale: float = 1.0
    baselines: tuple[np.ndarray, np.ndarray] | None = None
    """For survival, where the labels are events: the training hazard by each train and val patient's time."""

    @classmethod
    def of(
        cls, target: Target, place: int, train: Sequence[Patient], val: Sequence[Patient], basis: Sequence[Patient]
    ) -> "Objective":
        """A number's scale and the baseline hazard are those of the `basis` patients."""
        parts = train, val, basis
        if target.event:
            return cls._of_survival(*([p.labels[place] or (0, np.nan) for p in part] for part in parts))
        numbers: dict[object, int] = {name: number for number, name in enumerate(target.classes)}
        own, held, base = (
            np.array([numbers.get(p.labels[place], p.labels[place]) for p in each], float) for each in parts
        )
        known = own[~np.isnan(own)]
        if numbers:
            weights = class_weights(known.astype(int), len(numbers)).tolist()
            return cls(len(numbers), own, held, weights, len(known) / len(own))
        mean, scale = float(np.nanmean(base)), float(np.nanstd(base))
        return cls(0, (own - mean) / scale, (held - mean) / scale, [], len(known) / len(own), mean, scale)

    @classmethod
    def _of_survival(cls, *parts: Sequence[object]) -> "Objective":
        (times, events), (val_times, val_events), (base_times, base_events) = (np.array(p, float).T for p in parts)
        known = ~np.isnan(base_events)
        own, held = (cumulative_hazard(base_times[known], base_events[known], at) for at in (times, val_times))
        return cls(0, events, val_events, [], float((~np.isnan(events)).mean()), baselines=(own, held))

    def criterion(self, rows: np.ndarray, divisor: float) -> Criterion:
        baselines = self.baselines[0][rows].tolist() if self.baselines else None
        return Criterion(self.train[rows].tolist(), self.class_weights, divisor * self.known_share, baselines=baselines)

    def scores(self, outputs: np.ndarray) -> dict[str, float]:
        """From the network's outputs for the validation patients."""
        known = ~np.isnan(self.val)
        if not known.any():
            return {}
        if self.classes:
            return validation_scores(self.val[known].astype(int), np.exp(outputs[known]))
        baselines = self.baselines[1][known].tolist() if self.baselines else None
        criterion = Criterion(self.val[known].tolist(), [], known.sum(), baselines=baselines)
        return {"val_loss": float(criterion(torch.from_numpy(outputs[known])))}

    def calibration(self, outputs: np.ndarray, coverage: float) -> Calibration | Spread:
        known = ~np.isnan(self.val)
        if not self.classes:
            return fit_spread(self.mean, self.scale, self.val[known], outputs[known], coverage)
        training = self.train[~np.isnan(self.train)].astype(int)
        return fit_calibration(training, self.val[known].astype(int), outputs[known], coverage)


@dataclass(frozen=True)
class Objectives:
    parts: Sequence[Objective]
    first_weight: float | None

    @property
    def weights(self) -> list[float]:
        others = len(self.parts) - 1
        first = self.first_weight if self.first_weight and others else 1 / len(self.parts)
        return [first, *((1 - first) / others for _ in range(others))]

    def criteria(self, rows: np.ndarray, batch_size: int) -> Criteria:
        """For these training patients, who are some of a batch."""
        return Criteria(
            [part.criterion(rows, batch_size / weight) for part, weight in zip(self.parts, self.weights, strict=True)]
        )

    def scores(self, outputs: Sequence[np.ndarray]) -> dict[str, float]:
        """Each score's weighted mean over the targets for which it is defined."""
        found = [part.scores(own) for part, own in zip(self.parts, outputs, strict=True)]
        means = {}
        for name in ("val_auroc", "val_loss"):
            values = np.ma.masked_invalid([scores.get(name, np.nan) for scores in found])
            diverged = name == "val_loss" and any(not np.isfinite(scores[name]) for scores in found if scores)
            if diverged or values.count():
                means[name] = np.nan if diverged else float(np.ma.average(values, weights=self.weights))
        return means
