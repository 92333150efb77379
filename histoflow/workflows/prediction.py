"""Predicting for a batch of patients, where one that fails does not stop the rest."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from histoflow.cohorts.tile_folders import slides_by_name
from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.features.images import IMAGE_SUFFIXES, Tile
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions
from histoflow.inference.tiles import classify_tiles
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.slides.finding import find_files
from histoflow.tracking.models import Located
from histoflow.workflows.cases import Cases, load_slide
from histoflow.workflows.inputs import report_exclusions
from histoflow.workflows.options import Result


def run_prediction(model: Model, located: Located, cases: Cases, out: Path) -> Result:
    def predict_one(patient: str) -> np.ndarray:
        slides = [load_slide(model, cases, slide).bags for slide in cases.patients[patient]]
        return model.probabilities({name: [bags[name] for bags in slides] for name in slides[0]})

    return predict_patients(model, located, cases, predict_one, out, dict)


def predict_patients(
    model: Model,
    located: Located,
    cases: Cases,
    predict_one: Callable[[str], np.ndarray],
    out: Path,
    finish: Callable[[], Result],
) -> Result:
    """`finish` runs after the last patient, whether or not some failed, and adds to the result."""
    labels = cases.labels(model.config.target)
    excluded = report_exclusions(cases.excluded)
    out.parent.mkdir(parents=True, exist_ok=True)
    found, failures = _each(list(cases.patients), predict_one)
    predictions = Predictions.of(
        model.config,
        list(found),
        list(found.values()),
        None if labels is None else [labels.get(patient) for patient in found],
        slide_id=[";".join(cases.patients[patient]) for patient in found],
    )
    rows = [row | {"model_id": located.model_id} for row in predictions.rows()]
    if rows:
        write_csv(out, rows)
    result: Result = {"model_uri": located.pinned_uri, "predictions": rows, "failed": failures, "excluded": excluded}
    result |= {"out": str(out.absolute()) if rows else None} | finish()
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(cases.patients), "patients"), result)
    return result


def run_tile_prediction(model: Model, located: Located, paths: list[Path], out: Path) -> Result:
    files = find_files(paths, IMAGE_SUFFIXES)
    tiles = [Tile(file, str(file), slide) for file, slide in zip(files, slides_by_name(files), strict=True)]
    predictions = Predictions.of(model.config, [tile.name for tile in tiles], classify_tiles(model, tiles))
    rows = [row | {"model_id": located.model_id} for row in replace(predictions, id_column="tile").rows()]
    write_csv(out, rows)
    return {"model_uri": located.pinned_uri, "predictions": rows, "out": str(out.absolute())}


def _each(
    patients: list[str], predict_one: Callable[[str], np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    found, failures = {}, {}
    with progress_bar("Predicting") as report:
        for done, patient in enumerate(patients, 1):
            try:
                found[patient] = predict_one(patient)
            except HistoflowError as error:
                failures[patient] = str(error)
                if len(patients) > 1:
                    say(f"{patient}: failed, {error}")
            report(done, len(patients))
    return found, failures
