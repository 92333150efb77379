"""Whom a model was trained and tested on. These lists stay with the run and out of the model, which travels."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from mlflow.exceptions import MlflowException

from histoflow.catalog import R, Record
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
    """The test patients, with the model's probabilities for them."""

    table: str
    digest: str
    """Of their IDs, slides and labels, whatever the backbone."""
    patients: list[str]
    labels: list[str | None]
    probabilities: list[list[float]]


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
            return kind.model_validate_json(
                Path(store.client.download_artifacts(run_id, artifact, folder)).read_bytes()
            )
    except (MlflowException, OSError):
        return None
