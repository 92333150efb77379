"""Running a study's steps as children of one MLflow run. A finished step is not run again on resuming."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from histoflow.cohorts.tables import Table, read_table
from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.files import digest_of, write_json
from histoflow.hardware import pick_device
from histoflow.progress import say
from histoflow.reports.files import write_csv
from histoflow.slides.finding import find_slides
from histoflow.tracking.runs import Run, job_run
from histoflow.tracking.store import open_store
from histoflow.workflows.ensemble import ensemble
from histoflow.workflows.evaluate import evaluate
from histoflow.workflows.extract import extract
from histoflow.workflows.inputs import check_out_folder, read_labelled
from histoflow.workflows.options import Result
from histoflow.workflows.studies.cases import (
    DEVELOPMENT,
    HELD_OUT,
    StudyCases,
    check_before_extraction,
    cohort_members,
    sort_cases,
    write_cohort,
)
from histoflow.workflows.studies.plan import Plan, assignments
from histoflow.workflows.studies.report import Outcome, write_report
from histoflow.workflows.train import train
from histoflow.workflows.train_tiles import train_tiles

# A slide that fails for one of these reasons is an exclusion; any other failure is a fault to look into.
_ORDINARY_EXCLUSION = re.compile(r": (no tissue found|the detector found no .* tissue tiles)$")


@dataclass(frozen=True)
class _Steps:
    plan: Plan
    run: Run
    out: Path
    device: str

    def once(self, name: str, inputs: object, step: Callable[[], Result]) -> Result:
        record = self.run.scratch / f"{digest_of([name, inputs])}.json"
        if record.exists() and Path((result := json.loads(record.read_bytes())).get("out", self.out)).exists():
            say(f"== {name}: already done")
            return result
        say(f"== {name}")
        write_json(record, result := step())
        return result


def run_study(plan: Plan, out: Path, device: str) -> Result:
    pick_device(device)
    check_out_folder(out, plan.table)
    if plan.table.resolve().is_relative_to((out / "cohorts").resolve()):
        raise HistoflowError(f"--out {out} would overwrite the table {plan.table}; choose another folder")
    slides, table = _checked_inputs(plan)
    with open_store() as store, job_run(store, f"study {plan.name}", [plan.model_dump(mode="json"), str(out)]) as run:
        run.log_params("job", {"command": "study", "name": plan.name, "trials": plan.trials, "seed": plan.seed})
        run.log_json("study.json", plan.model_dump(mode="json"))
        steps = _Steps(plan, run, out, device)
        detector = _detector(steps, table)
        folders, failures = (
            _bags(steps, slides, detector) if slides else (dict(zip(plan.inputs, plan.features, strict=True)), {})
        )
        data = read_labelled(plan.table, list(folders.values()), plan.target)
        cases = sort_cases(plan, data, failures)
        run.log_dataset(plan.table, cases.digest, "training")
        outcomes = _models(steps, cases, folders)
        say("== report")
        result = write_report(plan, cases, outcomes, detector, failures, folders, run, out)
    if faults := [cause for cause in failures.values() if not _ORDINARY_EXCLUSION.search(cause)]:
        message = f"the report is written, but {batch_failure(faults, len(slides), 'slides')}"
        raise PartialFailureError(message, result | {"failed": failures})
    return result


def _checked_inputs(plan: Plan) -> tuple[dict[str, Path], Table]:
    if plan.features:
        table = read_labelled(plan.table, plan.features, plan.target).cohort.table
        cohort_members(plan, table)
        return {}, table
    from histoflow.features.backbones import pretrained_backbone
    from histoflow.workflows.recipes import weight_files

    found = find_slides(plan.slides)
    table = read_table(plan.table, found)
    check_before_extraction(plan, table, found)
    for name, file in weight_files(plan.backbones, _weights_for(plan, plan.backbones)).items():
        pretrained_backbone(name, file)  # a gated one is refused now, and not after the detector is trained
    wanted = set(table.slide_ids)
    return {name: path for name, path in found.items() if name in wanted}, table


def _weights_for(plan: Plan, models: list[str]) -> list[str]:
    from histoflow.features.backbones import catalog_entry

    names = {catalog_entry(re.sub(r"-(finetuned|frozen)$", "", model))[0] for model in models}
    return [text for text in plan.weights if "=" not in text or catalog_entry(text.partition("=")[0])[0] in names]


def _detector(steps: _Steps, table: Table) -> Result | None:
    plan, section = steps.plan, steps.plan.detector
    if section is None or section.uri:
        return {"model_uri": section.uri} if section else None
    source: Result = {"folder": section.tiles}
    if section.outlines:
        source = {
            "folder": plan.slides,
            "outlines": section.outlines,
            "outside": section.outside,
            "mpp": plan.extraction.mpp,
        }
        source |= {"tile_px": plan.extraction.tile_px, "table": _outlined_slides(steps, table)}
    step = partial(
        train_tiles,
        **source,
        model=section.models,
        positive=section.positive,
        stain=section.stain,
        weights=_weights_for(plan, section.models),
        input_px=plan.extraction.input_px,
        trials=section.trials,
        set=assignments(section.set),
        seed=plan.seed,
        name=f"{plan.name}-detector",
        out=steps.out / "detector",
        device=steps.device,
    )
    return steps.once("detector", None, step)


def _outlined_slides(steps: _Steps, table: Table) -> Path:
    """The detector learns from no external cohort, and from no patient whom the table marks for testing."""
    allowed = cohort_members(steps.plan, table)[DEVELOPMENT] - {
        p for p, part in (table.splits() or {}).items() if part == "test"
    }
    mpps, path = table.mpps(), steps.out / "cohorts/detector.csv"
    pairs = zip(table.slide_ids, table.patient_ids, strict=True)
    write_csv(path, [{"slide_id": s, "patient_id": p, "mpp": mpps.get(s)} for s, p in pairs if s and p in allowed])
    return path


def _bags(steps: _Steps, slides: dict[str, Path], detector: Result | None) -> tuple[dict[str, Path], dict[str, str]]:
    """Extraction resumes by itself, and notices a slide that has changed."""
    plan = steps.plan
    say("== features")
    try:
        result = extract(
            list(slides.values()),
            out=steps.out / "features" / ("" if len(plan.backbones) > 1 else plan.inputs[0]),
            backbone=plan.backbones,
            detector=detector["model_uri"] if detector else None,
            weights=_weights_for(plan, plan.backbones),
            table=plan.table,
            device=steps.device,
            **plan.extraction.model_dump(),
        )
    except PartialFailureError as error:
        if not error.result["tiles"]:
            raise
        result = error.result
    return dict(zip(plan.inputs, map(Path, result["features"]), strict=True)), result["failed"]


def _models(steps: _Steps, cases: StudyCases, folders: dict[str, Path]) -> dict[str, Outcome]:
    plan, entries = steps.plan, steps.plan.entries()
    files = {
        flow.name: f"{place}-{re.sub(r'[^A-Za-z0-9]+', '-', flow.name)[:60]}" for place, flow in enumerate(cases.flows)
    }
    tables = {
        f.name: write_cohort(f, plan.target, steps.out / f"cohorts/{files[f.name]}.csv")
        for f in cases.flows
        if any(f.parts.values())
    }
    inputs = [cases.digest, [table.read_text("utf-8") for table in tables.values()]]
    outcomes: dict[str, Outcome] = {}
    for name in [*entries, *plan.ensembles]:
        common: Result = {"name": f"{plan.name}-{name}", "out": steps.out / "models" / name / files[DEVELOPMENT]}
        members = plan.members(name) if name in plan.ensembles else [name]
        bags = list(dict.fromkeys(folders[entries[member].backbone] for member in members))
        if name in plan.ensembles:
            fit = partial(ensemble, [outcomes[member].uri for member in members], **common)
        else:
            common |= {
                "model": entries[name].model,
                "set": entries[name].settings,
                "trials": plan.trials,
                "seed": plan.seed,
            }
            fit = partial(
                train,
                tables[DEVELOPMENT],
                features=bags,
                target=plan.target,
                positive=plan.positive,
                device=steps.device,
                **common,
            )
        fitted = steps.once(name, inputs, fit)
        results = {HELD_OUT: fitted} if fitted["metrics"] else {}
        for cohort in list(tables)[1:]:
            folder = steps.out / "models" / name / files[cohort]
            score = partial(
                evaluate, fitted["model_uri"], tables[cohort], features=bags, out=folder, device=steps.device
            )
            results[cohort] = steps.once(f"{name} on {cohort}", [inputs, fitted["model_uri"]], score)
        by_tile = name in entries and entries[name].variant.scored_by == "tile"
        outcomes[name] = Outcome(fitted["model_uri"], results, by_tile)
    return outcomes
