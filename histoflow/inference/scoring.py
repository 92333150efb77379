"""All of a model's predictions for a cohort: a row a patient, and scores over every target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from histoflow.cohorts.labels import order_classes
from histoflow.cohorts.tables import Label
from histoflow.inference.answers import Answers
from histoflow.inference.config import ModelConfig
from histoflow.inference.predictions import Predictions
from histoflow.stats.bootstrap import Estimate, estimates, mean_over_folds, resample_mean
from histoflow.stats.metrics import Values

Labels = Sequence[Label | None] | None


@dataclass(frozen=True)
class CohortPredictions:
    parts: list[Predictions]
    """One for each target, all with the same rows."""
    novelty: np.ndarray
    unusual_covariates: np.ndarray
    id_column: str | None = "patient_id"

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        ids: Sequence[str],
        answers: Answers,
        labels: Sequence[Labels] = (),
        details: dict[str, Sequence[Any]] | None = None,
    ) -> "CohortPredictions":
        """`labels` has a column for each target, or None where there is no such column."""
        each = zip(config.targets, answers.targets, labels or [None] * len(config.targets), strict=True)
        parts = [Predictions(target, ids, answer, own, details or {}) for target, answer, own in each]
        return cls(parts, answers.novelty, answers.unusual_covariates)

    def __len__(self) -> int:
        return len(self.novelty)

    @property
    def flagged(self) -> np.ndarray:
        return Answers([], self.novelty, self.unusual_covariates).out_of_distribution

    def prefix(self, part: Predictions) -> str:
        """With several targets, the names of a target's metrics and plots start with its own."""
        return f"{part.target.name}_" if len(self.parts) > 1 else ""

    def rows(self) -> list[dict[str, Any]]:
        first = self.parts[0]
        columns = ({self.id_column: first.patient_ids} if self.id_column else {}) | first.details
        for part in self.parts:
            columns |= part.columns()
        columns |= {"ood": self.flagged.tolist(), "ood_score": self.novelty.tolist()}
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def grouped_by(self, column: str) -> dict[str, "CohortPredictions"]:
        places: dict[str, list[int]] = {}
        for place, value in enumerate(self.parts[0].details[column]):
            places.setdefault(value, []).append(place)
        return {value: self._subset(places[value]) for value in order_classes(places)}

    def resampled(self, seed: int = 0) -> Values:
        """Each target on the patients who have it."""
        found: Values = {}
        for part in filter(lambda part: part.labels, map(Predictions.labelled, self.parts)):
            found |= {self.prefix(part) + name: values for name, values in part.resampled(seed).items()}
        return found | {"ood_rate": resample_mean(self.flagged, self.parts[0].owners, seed)}

    def scores(self) -> dict[str, Estimate]:
        return estimates(self.resampled())

    def fold_mean_scores(self) -> dict[str, Estimate]:
        folds = [fold.resampled(seed) for seed, fold in enumerate(self.grouped_by("fold").values())]
        return {f"{name}_fold_mean": value for name, value in estimates(mean_over_folds(folds)).items()}

    def _subset(self, places: list[int]) -> "CohortPredictions":
        parts = list(map(partial(Predictions.subset, places=places), self.parts))
        return replace(
            self, parts=parts, novelty=self.novelty[places], unusual_covariates=self.unusual_covariates[places]
        )
