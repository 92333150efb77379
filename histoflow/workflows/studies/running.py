"""Running a study from its plan to its report."""

import re
from functools import partial
from pathlib import Path

from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.hardware import pick_device
from histoflow.progress import say
from histoflow.tracking.runs import job_run
from histoflow.tracking.store import open_store
from histoflow.workflows.ensemble import ensemble
from histoflow.workflows.evaluate import evaluate
from histoflow.workflows.inputs import check_out_folder, read_labelled
from histoflow.workflows.options import Result
from histoflow.workflows.studies.cases import HELD_OUT, StudyCases, cohort_members, sort_cases, write_cohort
from histoflow.workflows.studies.from_slides import StudySlides
from histoflow.workflows.studies.plan import FINETUNED, Plan
from histoflow.workflows.studies.report import Outcome, write_report
from histoflow.workflows.studies.steps import Steps
from histoflow.workflows.train import train

# A slide that fails for one of these reasons is an exclusion; any other failure is a fault to look into.
_ORDINARY_EXCLUSION = re.compile(r": (no tissue found|the detector found no .* tissue tiles)$")


def run_study(plan: Plan, out: Path, device: str) -> Result:
    pick_device(device)
    check_out_folder(out, plan.table)
    if plan.table.resolve().is_relative_to((out / "cohorts").resolve()):
        raise HistoflowError(f"--out {out} would overwrite the table {plan.table}; choose another folder")
    slides = StudySlides.checked(plan) if plan.slides else None
    if not slides:
        cohort_members(plan, read_labelled(plan.table, plan.features, plan.target).cohort.table)
    with open_store() as store, job_run(store, f"study {plan.name}", [plan.model_dump(mode="json"), str(out)]) as run:
        run.log_params("job", {"command": "study", "name": plan.name, "trials": plan.trials, "seed": plan.seed})
        run.log_json("study.json", plan.model_dump(mode="json"))
        steps = Steps(plan, run, out, device)
        detector = slides.detector(steps) if slides else None
        folders, failures = (
            slides.bags(steps, detector) if slides else (dict(zip(plan.inputs, plan.features, strict=True)), {})
        )
        cases = sort_cases(plan, read_labelled(plan.table, list(folders.values()), plan.target), failures)
        run.log_dataset(plan.table, cases.digest, "training")
        if slides:
            for name in plan.finetuned:
                folders[name] = slides.finetuned_bags(
                    steps, name, cases, folders[name.removesuffix(FINETUNED)], detector
                )
        outcomes = _models(steps, cases, folders)
        say("== report")
        result = write_report(plan, cases, outcomes, detector, failures, folders, run, out)
    if slides and (faults := [cause for cause in failures.values() if not _ORDINARY_EXCLUSION.search(cause)]):
        message = f"the report is written, but {batch_failure(faults, len(slides.files), 'slides')}"
        raise PartialFailureError(message, result | {"failed": failures})
    return result


def _models(steps: Steps, cases: StudyCases, folders: dict[str, Path]) -> dict[str, Outcome]:
    plan, entries = steps.plan, steps.plan.entries()
    tables = {
        flow.name: write_cohort(flow, plan.target, steps.out / f"cohorts/{place}-{_plain(flow.name)}.csv")
        for place, flow in enumerate(cases.flows)
        if any(flow.parts.values())
    }
    inputs = [cases.digest, [table.read_text("utf-8") for table in tables.values()]]
    (_, development), *external = tables.items()
    outcomes: dict[str, Outcome] = {}
    for name in [*entries, *plan.ensembles]:
        out = steps.out / "models" / name
        common: Result = {"name": f"{plan.name}-{name}", "out": out / development.stem}
        members = plan.members(name) if name in plan.ensembles else [name]
        bags = list(dict.fromkeys(folders[entries[member].backbone] for member in members))
        if name in plan.ensembles:
            fit = partial(ensemble, [outcomes[member].uri for member in members], **common)
        else:
            common |= plan.model_dump(include={"target", "positive", "trials", "seed"}) | {"device": steps.device}
            fit = partial(
                train, development, features=bags, model=entries[name].model, set=entries[name].settings, **common
            )
        fitted = steps.once(name, inputs, fit)
        results = {HELD_OUT: fitted} if fitted["metrics"] else {}
        for cohort, table in external:
            score = partial(
                evaluate, fitted["model_uri"], table, features=bags, out=out / table.stem, device=steps.device
            )
            results[cohort] = steps.once(f"{name} on {cohort}", [inputs, fitted["model_uri"]], score)
        by_tile = name in entries and entries[name].variant.scored_by == "tile"
        outcomes[name] = Outcome(fitted["model_uri"], results, by_tile)
    return outcomes


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", name)[:60]
