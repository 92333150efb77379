"""Scoring a stored model, and the checks that keep the score honest."""

from collections.abc import Mapping
from pathlib import Path

from histoflow.cohorts.bagset import BagSet
from histoflow.cohorts.cohort import Cohort
from histoflow.errors import HistoflowError, listed
from histoflow.features.bags import read_bag
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions, class_numbers
from histoflow.reports.files import flat_metrics
from histoflow.tracking.models import Located, is_logged
from histoflow.tracking.runs import job_run
from histoflow.tracking.seen import Seen, read_seen
from histoflow.tracking.store import open_store
from histoflow.workflows.fitting import patch_scores, probabilities_for
from histoflow.workflows.inputs import Labelled, cohort_digest, report_exclusions
from histoflow.workflows.options import Result
from histoflow.workflows.results import Findings, describe_task, publish_findings


def run_evaluation(
    model: Model, located: Located, data: Labelled, *, by: str | None, out: Path | None, different_people: bool
) -> Result:
    cohort = _test_rows(data.cohort)
    table, patients, config = cohort.table, cohort.patients, model.config
    labels = [patient.label for patient in patients]
    class_numbers(labels, config.classes, f"{table.path}: '{data.target}'")
    groups = table.groups(by) if by else {}
    bags = _by_input(model, data.load_bags(patients))
    digest = cohort_digest(patients, list(bags.values()))
    with open_store() as store:
        refuse_seen(read_seen(store, config.training_runs), cohort, bags, different_people=different_people)
        result: Result = describe_task(config.target, config.classes) | {"model_uri": located.pinned_uri}
        result |= {"patients": len(patients), "excluded": report_exclusions(cohort.excluded)}
        with job_run(
            store, f"evaluate {located.pinned_uri} on {table.path.stem}", [located.model_id, digest, by]
        ) as run:
            run.log_params(
                "job", {"command": "evaluate", "uri": located.pinned_uri, "different_people": different_people}
            )
            run.log_json("patients/excluded.json", cohort.excluded)
            details = {"subgroup": [groups.get(patient.id, "(blank)") for patient in patients]} if by else {}
            ids = [patient.id for patient in patients]
            predictions = Predictions.of(config, ids, probabilities_for(model, bags, patients), labels, **details)
            tables = {}
            if by:
                result["subgroups"] = _subgroups(predictions)
                tables["subgroups.csv"] = [
                    {"subgroup": value, "patients": group["patients"], **group["metrics"]}
                    for value, group in result["subgroups"].items()
                ]
            result |= publish_findings(
                run, Findings(predictions, predictions.scores() | patch_scores(model, bags, patients), tables), out
            )
            model_id = located.model_id if is_logged(store, located.model_id) else None
            run.log_metrics(
                result["metrics"], model_id=model_id, dataset=run.log_dataset(table.path, digest, "evaluation")
            )
            return result


def refuse_seen(
    lists: list[Seen] | None, cohort: Cohort, bags: Mapping[str, BagSet], *, different_people: bool
) -> None:
    """By patient ID, by slide ID, and by the features themselves, which no renaming changes."""
    if lists is None and not different_people:
        raise HistoflowError(
            "the model's training run is not in this store, so overlap with its patients cannot be checked; "
            "if you know that there is none, add --different-people"
        )
    slides = [by_slide for seen in lists or [] for by_slide in seen.bag_digests.values()]
    digests = {digest for by_slide in slides for digest in by_slide.values()}
    copies = [p.id for p in cohort.patients if any(b.digests[s] in digests for b in bags.values() for s in p.slide_ids)]
    names = {patient.casefold() for seen in lists or [] for patient in seen.patients}
    names |= {slide.casefold() for by_slide in slides for slide in by_slide}
    namesakes = [p.id for p in cohort.patients if any(name.casefold() in names for name in (p.id, *p.slide_ids))]
    if copies:
        raise HistoflowError(
            f"{cohort.table.path}: the model was trained or validated on {len(copies)} of these patients "
            f"({listed(copies)}); mark the others 'test' in a split column, as its run's split.csv does"
        )
    if namesakes and not different_people:
        raise HistoflowError(
            f"{cohort.table.path}: {len(namesakes)} patients have IDs that the model saw in training "
            f"({listed(namesakes)}); remove them or, if they are other people, add --different-people"
        )


def _test_rows(cohort: Cohort) -> Cohort:
    parts = cohort.table.splits()
    if not parts:
        return cohort
    tested = cohort.restricted_to(
        {patient for patient, part in parts.items() if part == "test"}, "patients not marked test"
    )
    if not tested.patients:
        raise HistoflowError(f"{cohort.table.path}: no patient with a label and a bag has 'test' in the split column")
    return tested


def _by_input(model: Model, bags: Mapping[Path, BagSet]) -> dict[str, BagSet]:
    named: dict[str, BagSet] = {}
    for folder, each in bags.items():
        file = each.file_without_coords or each.first_file
        name = model.input_for(read_bag(file), file, folder.resolve().name).name
        if named.setdefault(name, each) is not each:
            raise HistoflowError(f"{folder}: another --features folder also holds the bags for {name}")
    if missing := [each for each in model.config.inputs if each.name not in named]:
        raise HistoflowError(f"the model also needs --features with {missing[0]}")
    return named


def _subgroups(predictions: Predictions) -> dict[str, Result]:
    return {
        value: {"patients": len(group.patient_ids), "metrics": flat_metrics(group.scores())}
        for value, group in predictions.grouped_by("subgroup").items()
    }
