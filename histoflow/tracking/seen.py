"""Whom a model was trained and tested on. These lists stay with the run and out of the model, which travels."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from mlflow.exceptions import MlflowException

from histoflow.catalog import R, Record
from histoflow.cohorts.tables import Label
from histoflow.inference.answers import Answer, Answers
from histoflow.tracking.runs import Run
from histoflow.tracking.store import Store

_SEEN = "patients/seen.json"
_HELD_OUT = "patients/held_out.json"


class Seen(Record):
    """The training and validation patients."""

    patients: list[str]
    bag_digests: dict[str, dict[str, str]]
    """By input name, then by slide ID."""


class HeldOut(Record):
    """The test patients, with the model's answers for them."""

    table: str
    digest: str
    """Of their IDs, slides and labels, whatever the backbone."""
    patients: list[str]
    labels: list[list[Label | None]]
    """By target."""
    answers: list[dict[str, Any]]
    """By target."""
    novelty: list[float]
    unusual_covariates: list[bool]
    shortcuts: list[dict[str, Any]]

    @classmethod
    def of(cls, answers: Answers, **others: Any) -> "HeldOut":
        targets = [
            {name: part.tolist() for name, part in own._replace(embeddings=None)._asdict().items() if part is not None}
            for own in answers.targets
        ]
        flags = answers.unusual_covariates.tolist()
        return cls(answers=targets, novelty=answers.novelty.tolist(), unusual_covariates=flags, **others)

    def as_answers(self) -> Answers:
        targets = [Answer(**{name: np.array(part) for name, part in own.items()}) for own in self.answers]
        return Answers(targets, np.array(self.novelty), np.array(self.unusual_covariates))


def log_seen(run: Run, seen: Seen) -> None:
    run.log_json(_SEEN, seen.model_dump())


def log_held_out(run: Run, held_out: HeldOut) -> None:
    run.log_json(_HELD_OUT, held_out.model_dump())


def read_seen(store: Store, run_ids: Iterable[str]) -> list[Seen] | None:
    """None if any of the runs is not in this store."""
    lists = [_read(store, run_id, _SEEN, Seen) for run_id in run_ids]
    return [seen for seen in lists if seen] if all(lists) else None


def read_held_out(store: Store, run_id: str) -> HeldOut | None:
    return _read(store, run_id, _HELD_OUT, HeldOut)


def _read(store: Store, run_id: str, artifact: str, kind: type[R]) -> R | None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return kind.model_validate(
                json.loads(Path(store.client.download_artifacts(run_id, artifact, folder)).read_bytes())
            )
    except (MlflowException, OSError):
        return None
