"""A model's probabilities for a set of patients, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from histoflow.cohorts.labels import label_key, order_classes
from histoflow.errors import HistoflowError, listed
from histoflow.inference.config import ModelConfig
from histoflow.stats.bootstrap import Estimate, estimates, mean_over_folds, resample
from histoflow.stats.metrics import Values, classification_metrics, predicted_classes


@dataclass(frozen=True)
class Predictions:
    target: str
    classes: Sequence[str]
    threshold: float
    patient_ids: Sequence[str]
    probabilities: np.ndarray
    labels: Sequence[str | None] | None = None
    details: dict[str, Sequence[Any]] = field(default_factory=dict)
    """Further columns, such as `fold`."""
    id_column: str | None = "patient_id"
    """Rows are tiles where IDs repeat, and those of one ID are resampled together."""

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        patient_ids: Sequence[str],
        probabilities: ArrayLike,
        labels: Sequence[str | None] | None = None,
        **details: Sequence[Any],
    ) -> "Predictions":
        table = np.reshape(probabilities, (len(patient_ids), len(config.classes)))
        return cls(config.target, config.classes, config.threshold, patient_ids, table, labels, details)

    @property
    def predicted(self) -> np.ndarray:
        return predicted_classes(self.probabilities, self.threshold)

    @property
    def truth(self) -> np.ndarray:
        """Class numbers, in the model's order."""
        return class_numbers(self.labels or [], self.classes, f"column '{self.target}'")

    def rows(self) -> list[dict[str, Any]]:
        columns: dict[str, Sequence[Any]] = {self.id_column: self.patient_ids} if self.id_column else {}
        columns |= self.details
        if self.labels is not None:
            columns[self.target] = self.labels
        columns[f"{self.target}_pred"] = [self.classes[number] for number in self.predicted]
        for name, values in zip(self.classes, self.probabilities.T, strict=True):
            columns[f"{self.target}_prob_{name}"] = values.tolist()
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def subset(self, places: Sequence[int]) -> "Predictions":
        return replace(
            self,
            patient_ids=[self.patient_ids[place] for place in places],
            probabilities=self.probabilities[list(places)],
            labels=self.labels and [self.labels[place] for place in places],
            details={name: [values[place] for place in places] for name, values in self.details.items()},
        )

    def grouped_by(self, column: str) -> dict[str, "Predictions"]:
        places: dict[str, list[int]] = {}
        for place, value in enumerate(self.details[column]):
            places.setdefault(value, []).append(place)
        return {value: self.subset(places[value]) for value in order_classes(places)}

    def resampled(self, seed: int = 0) -> Values:
        truth, predicted = self.truth, self.predicted
        ids, owners = np.unique(self.patient_ids, return_inverse=True)
        return resample(
            lambda weights: classification_metrics(truth, self.probabilities, predicted, self.classes, weights),
            len(ids),
            seed,
            owners,
        )

    def scores(self) -> dict[str, Estimate]:
        return estimates(self.resampled())

    def fold_mean_scores(self) -> dict[str, Estimate]:
        folds = [fold.resampled(seed) for seed, fold in enumerate(self.grouped_by("fold").values())]
        return {f"{name}_fold_mean": value for name, value in estimates(mean_over_folds(folds)).items()}


def class_numbers(labels: Sequence[str | None], classes: Sequence[str], source: str) -> np.ndarray:
    numbers = {label_key(name): number for number, name in enumerate(classes)}
    keys = {label: label_key(label or "") for label in set(labels)}
    if unknown := sorted(str(label) for label, key in keys.items() if key not in numbers):
        raise HistoflowError(f"{source} has {listed(unknown)}, but the model's classes are {listed(classes, 12)}")
    return np.array([numbers[keys[label]] for label in labels], int)
