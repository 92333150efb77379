"""Predicting for a batch of patients, where one that fails does not stop the rest."""

from pathlib import Path

import numpy as np

from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.features.bags import Bag, read_bag
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.tracking.models import Located
from histoflow.workflows.cases import Cases, is_bag
from histoflow.workflows.inputs import report_exclusions
from histoflow.workflows.options import Result


def run_prediction(model: Model, located: Located, cases: Cases, out: Path) -> Result:
    target = model.config.target
    labels = cases.table.labels(target) if cases.table and cases.table.sheet.has(target) else None
    excluded = report_exclusions(cases.excluded)
    out.parent.mkdir(parents=True, exist_ok=True)
    found, failures = _predict_each(model, cases)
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
    result = {"model_uri": located.pinned_uri, "predictions": rows, "failed": failures, "excluded": excluded}
    result["out"] = str(out.absolute()) if rows else None
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(cases.patients), "patients"), result)
    return result


def _predict_each(model: Model, cases: Cases) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    found, failures = {}, {}
    with progress_bar("Predicting") as report:
        for done, (patient, slide_ids) in enumerate(cases.patients.items(), 1):
            try:
                slides = [slide_bags(model, cases.files[slide], cases.mpps.get(slide)) for slide in slide_ids]
                found[patient] = model.probabilities({name: [bags[name] for bags in slides] for name in slides[0]})
            except HistoflowError as error:
                failures[patient] = str(error)
                if len(cases.patients) > 1:
                    say(f"{patient}: failed, {error}")
            report(done, len(cases.patients))
    return found, failures


def slide_bags(model: Model, files: list[Path], mpp: float | None) -> dict[str, Bag]:
    """A bag for each of the model's inputs: from bag files, and from the slide itself for any that they lack."""
    bags: dict[str, Bag] = {}
    sources: dict[str, Path] = {}
    for file in filter(is_bag, files):
        bag = read_bag(file)
        name = model.input_for(bag, file, file.absolute().parent.name).name
        if sources.setdefault(name, file) != file:
            raise HistoflowError(f"{sources[name]} and {file} are two bags with the same slide ID: rename one")
        bags[name] = bag
    missing = [each for each in model.config.inputs if each.name not in bags]
    if not missing:
        return bags
    slide = next((file for file in files if not is_bag(file)), None)
    if slide is None:
        raise HistoflowError(f"{files[0]}: the model also needs this slide's bag with {missing[0]}")
    with progress_bar(slide.stem) as report:
        return model.bags_from_slide(slide, mpp, report) | bags
