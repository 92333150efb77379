"""Training and cross-validation as MLflow jobs, once their input has passed its checks."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from histoflow.cohorts.cohort import Cohort, Patient
from histoflow.cohorts.splits import Split
from histoflow.files import digest_of
from histoflow.hardware import pick_device
from histoflow.inference.ensemble import combine
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions
from histoflow.nets.classifier import Classifier
from histoflow.progress import say
from histoflow.reports.files import flat_metrics
from histoflow.tracking.runs import Dataset, Run, job_run
from histoflow.tracking.seen import HeldOut, log_held_out, log_seen
from histoflow.tracking.store import open_store
from histoflow.training.variants import Variant
from histoflow.workflows.fitting import Problem, named_inputs, patch_scores, probabilities_for, recipe_files
from histoflow.workflows.inputs import Labelled, cohort_digest, report_exclusions
from histoflow.workflows.options import Result
from histoflow.workflows.results import Findings, describe_task, publish_findings, publish_model


def make_problem(
    data: Labelled, cohort: Cohort, classes: list[str], variant: Variant, *, trials: int, seed: int, device: str
) -> Problem:
    processor = pick_device(device)
    bags = named_inputs(data.load_bags(cohort.patients))
    Classifier(variant.architecture, 1, len(classes), variant.network)  # refuses bad settings before a run is made
    return Problem(data.target, classes, bags, variant, trials, seed, processor)


def run_training(
    problem: Problem, cohort: Cohort, split: Split, *, model: str, name: str | None, out: Path | None
) -> Result:
    parts = {patient.id: part for part, patients in split.parts().items() for patient in patients}
    with _job("train", problem, cohort, parts, model, name) as (run, dataset, result):
        result["patients"] = {part: len(patients) for part, patients in split.parts().items()}
        run.log_params("patients", result["patients"])
        fitted = problem.fit(split, run, Path(model).stem)
        tables = {"split.csv": _assignment_rows(problem.target, cohort, "split", parts)}
        if split.test:
            ids, labels = [p.id for p in split.test], [p.label for p in split.test]
            predictions = Predictions.of(
                fitted.config, ids, probabilities_for(fitted, problem.bags, split.test), labels
            )
            findings = Findings(
                predictions, predictions.scores() | patch_scores(fitted, problem.bags, split.test), tables
            )
            log_held_out(run, _held_out(cohort, split.test, predictions))
        else:
            say("The split has no test patients, so there are no scores; use `evaluate` on a held-out cohort")
            findings = Findings(None, {}, tables)
        result |= publish_findings(run, findings, out)
        return result | publish_model(
            run, _complete(fitted, problem, split.train + split.val, run), name, findings, dataset
        )


def run_crossval(
    problem: Problem, cohort: Cohort, splits: Mapping[str, Split], *, model: str, name: str | None, out: Path | None
) -> Result:
    folds = {patient.id: fold for fold, split in splits.items() for patient in split.test}
    with _job("crossval", problem, cohort, folds, model, name) as (run, dataset, result):
        result |= {"patients": len(folds), "folds": {}}
        run.log_params("patients", {"all": len(folds), "folds": len(splits)})
        models: list[Model] = []
        probabilities: dict[str, np.ndarray] = {}
        for fold, split in splits.items():
            with run.child(f"fold {fold}") as child:
                fitted = problem.fit(split, child, f"{Path(model).stem} fold {fold}")
                ids, found = [p.id for p in split.test], probabilities_for(fitted, problem.bags, split.test)
                metrics = flat_metrics(
                    Predictions.of(fitted.config, ids, found, [p.label for p in split.test]).scores()
                )
                child.log_metrics(metrics)
            result["folds"][fold] = {"patients": len(ids), "metrics": metrics}
            probabilities |= dict(zip(ids, found, strict=True))
            models += [fitted] if name else []
        ids, labels = [p.id for p in cohort.patients], [p.label for p in cohort.patients]
        pooled = Predictions.of(
            fitted.config, ids, [probabilities[i] for i in ids], labels, fold=[folds[i] for i in ids]
        )
        tables = {"folds.csv": _assignment_rows(problem.target, cohort, "fold", folds)}
        findings = Findings(pooled, pooled.fold_mean_scores() | pooled.scores(), tables)
        result |= publish_findings(run, findings, out)
        if name is None:
            run.log_metrics(result["metrics"], dataset=dataset)
            return result
        ensemble = combine(models, lambda first, second: first[1].name == second[1].name)
        return result | publish_model(run, _complete(ensemble, problem, cohort.patients, run), name, findings, dataset)


@contextmanager
def _job(
    kind: str, problem: Problem, cohort: Cohort, assignment: Mapping[str, str], model: str, name: str | None
) -> Iterator[tuple[Run, Dataset, Result]]:
    digest = cohort_digest(cohort.patients, list(problem.bags.values()))
    title = f"{kind} {name or problem.target} ({Path(model).stem})"
    result = describe_task(problem.target, problem.classes) | {"excluded": report_exclusions(cohort.excluded)}
    with open_store() as store, job_run(store, title, [kind, digest, assignment, problem.identity]) as run:
        settings = {
            "command": kind,
            "model": model,
            "trials": problem.trials,
            "seed": problem.seed,
            "device": problem.device,
        }
        run.log_params("job", settings)
        run.log_params("data", describe_task(problem.target, problem.classes) | {"digest": digest})
        run.log_params(
            "features", {input_name: bags.recipe or "no recipe" for input_name, bags in problem.bags.items()}
        )
        run.log_json("variant.json", problem.variant.model_dump())
        run.log_json("patients/excluded.json", cohort.excluded)
        yield run, run.log_dataset(cohort.table.path, digest, "training"), result


def _complete(fitted: Model, problem: Problem, seen: Sequence[Patient], run: Run) -> Model:
    """The model with its backbones, and tied to the run that lists whom it saw."""
    log_seen(run, problem.seen(seen))
    config = fitted.config.model_copy(update={"training_runs": [run.id]})
    return Model(config, fitted.classifiers, recipe_files(problem.bags, run.scratch))


def _held_out(cohort: Cohort, patients: Sequence[Patient], predictions: Predictions) -> HeldOut:
    return HeldOut(
        table=str(cohort.table.path.absolute()),
        digest=digest_of([(patient.id, patient.slide_ids, patient.label) for patient in patients]),
        patients=[patient.id for patient in patients],
        labels=[patient.label for patient in patients],
        probabilities=predictions.probabilities.tolist(),
    )


def _assignment_rows(target: str, cohort: Cohort, column: str, values: Mapping[str, str]) -> list[Result]:
    """A table that the commands take as it is."""
    return [
        {"slide_id": slide, "patient_id": patient.id, target: patient.label, column: values[patient.id]}
        for patient in cohort.patients
        for slide in patient.slide_ids
    ]
