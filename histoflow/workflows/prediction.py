"""Predicting for a batch of patients, where one that fails does not stop the rest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from histoflow.cohorts.records import read_records
from histoflow.cohorts.tile_folders import slides_by_name
from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.features.images import IMAGE_SUFFIXES, Tile
from histoflow.inference.answers import Answers, stacked
from histoflow.inference.cox_model import CoxModel
from histoflow.inference.model import Case, Model
from histoflow.inference.scoring import CohortPredictions
from histoflow.inference.tiles import classify_tiles
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.slides.finding import find_files
from histoflow.tracking.models import Located
from histoflow.workflows.cases import Cases, load_slide
from histoflow.workflows.inputs import report_exclusions
from histoflow.workflows.options import Result


def run_prediction(model: Model, located: Located, cases: Cases, out: Path) -> Result:
    def predict_one(patient: str, covariates: Mapping[str, object]) -> Answers:
        return model.answer(
            Case.of([load_slide(model, cases, slide).bags for slide in cases.patients[patient]], covariates)
        )

    return predict_patients(model, located, cases, predict_one, out, dict)


def predict_patients(
    model: Model,
    located: Located,
    cases: Cases,
    predict_one: Callable[[str, Mapping[str, object]], Answers],
    out: Path,
    finish: Callable[[], Result],
) -> Result:
    """`finish` runs after the last patient, whether or not some failed, and adds to the result."""
    labels, covariates = list(map(cases.labels, model.config.targets)), cases.covariates(model.config.covariates)
    excluded, imputed = report_exclusions(cases.excluded), {}
    out.parent.mkdir(parents=True, exist_ok=True)

    def checked(patient: str) -> Answers:
        try:
            imputed[patient] = model.imputed(covariates[patient])  # before a slide is read
        except HistoflowError as error:
            raise HistoflowError(f"{cases.table and cases.table.path}: patient {patient}: {error}") from None
        return predict_one(patient, covariates[patient])

    (found, failures), rows = _each(list(cases.patients), checked), []
    if found:
        details: dict[str, Sequence[Any]] = {"slide_id": [";".join(cases.patients[patient]) for patient in found]}
        details |= {"imputed": [imputed[patient] for patient in found]} if model.config.covariates else {}
        columns = [None if own is None else [own.get(patient) for patient in found] for own in labels]
        predictions = CohortPredictions.of(model.config, list(found), stacked(list(found.values())), columns, details)
        write_csv(out, rows := [row | {"model_id": located.model_id} for row in predictions.rows()])
    result: Result = {"model_uri": located.pinned_uri, "predictions": rows, "failed": failures, "excluded": excluded}
    result |= {"out": str(out.absolute()) if rows else None} | finish()
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(cases.patients), "patients"), result)
    return result


def run_tile_prediction(model: Model, located: Located, paths: list[Path], out: Path) -> Result:
    files = find_files(paths, IMAGE_SUFFIXES)
    tiles = [Tile(file, str(file), slide) for file, slide in zip(files, slides_by_name(files), strict=True)]
    predictions = CohortPredictions.of(model.config, [tile.name for tile in tiles], classify_tiles(model, tiles))
    rows = [row | {"model_id": located.model_id} for row in replace(predictions, id_column="tile").rows()]
    write_csv(out, rows)
    return {"model_uri": located.pinned_uri, "predictions": rows, "out": str(out.absolute())}


def run_cox_prediction(model: CoxModel, located: Located, tables: list[Path], out: Path) -> Result:
    records = read_records(tables, model.terms[0].name)
    columns = {term.name: records.values(term, averaged=term.name == model.marker) for term in model.terms}
    rows, failures = [], {}
    for patient in records.patients:
        try:
            answer = model.answer({name: own.get(patient) for name, own in columns.items()})
            rows.append({"patient_id": patient} | answer | {"model_id": located.model_id})
        except HistoflowError as error:
            failures[patient] = f"{tables[0]}: {patient}: {error}"
    write_csv(out, rows)
    result = {"model_uri": located.pinned_uri, "predictions": rows, "failed": failures, "out": str(out.absolute())}
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(records.patients), "patients"), result)
    return result


def _each(patients: list[str], predict_one: Callable[[str], Answers]) -> tuple[dict[str, Answers], dict[str, str]]:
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
