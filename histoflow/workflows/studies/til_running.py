"""Running a lymphocyte study: both stages and their ablations, the index, and survival."""

from functools import partial
from pathlib import Path

from histoflow.cohorts.outlined import OUTSIDE, WITHIN
from histoflow.cohorts.sheets import column_key
from histoflow.cohorts.tile_folders import read_tile_folder
from histoflow.errors import PartialFailureError
from histoflow.progress import say
from histoflow.spread.placement import Placement
from histoflow.workflows.options import Result
from histoflow.workflows.studies.from_slides import weights_for
from histoflow.workflows.studies.plan import assignments
from histoflow.workflows.studies.running import accounted, check_before_study, study_run
from histoflow.workflows.studies.steps import Ledger
from histoflow.workflows.studies.til_cases import TilCases
from histoflow.workflows.studies.til_plan import Stage, TilPlan
from histoflow.workflows.studies.til_report import Trained, write_til_report
from histoflow.workflows.survival import survival
from histoflow.workflows.til import til
from histoflow.workflows.tile_candidates import read_candidates
from histoflow.workflows.train_tiles import train_tiles


def run_til_study(plan: TilPlan, out: Path, placement: Placement) -> Result:
    check_before_study(plan, out, placement)
    cases = TilCases.read(plan)
    for stage in (plan.lesion, plan.til):
        models = [stage.model, *stage.ablations.values()]
        read_candidates(models, weights_for(plan.weights, models), assignments(stage.set))
    sources = _sources(plan, cases, out)
    with study_run(plan, out) as run:
        ledger = Ledger(run, out, placement)
        lesion = _train(ledger, plan, "lesion", plan.lesion, sources["lesion"], {})
        both = _train(ledger, plan, "til", plan.til, sources["til"], {"lesion_model": lesion.main["model_uri"]})
        parts = cases.split_after([Path(each.main["out"], "split.csv") for each in (lesion, both)])
        index = _index(ledger, cases, both.main["model_uri"], cases.write(out / "cohorts/slides.csv", parts))
        followed = cases.write(out / "cohorts/survival.csv", parts, cases.followed())
        outcomes = {name: _survival(ledger, cases, name, followed, index["out"]) for name in cases.endpoints()}
        say("== report")
        result = write_til_report(cases, {"Lesion stage": lesion, "TIL stage": both}, index, outcomes, parts, ledger)
    return accounted(result, index["failed"], len(cases.batch.files))


def _sources(plan: TilPlan, cases: TilCases, out: Path) -> dict[str, Result]:
    """Each stage's options for `train-tiles`."""
    if not plan.tiles:
        table = cases.write(out / "cohorts/outlined.csv", cases.drawn_split())
        common = {"folder": list(cases.batch.files.values()), "outlines": plan.outlines, "table": table}
        outside = (plan.non_lesion or [OUTSIDE])[0]
        return {
            "lesion": common | {"ignore": plan.til_class, "outside": outside, "non_lesion": plan.non_lesion or outside},
            "til": common | {"positive": plan.til_class, "by": WITHIN},
        }
    read_tile_folder(plan.tiles / "lesion")
    columns = read_tile_folder(plan.tiles / "til").tiles[0].details
    wanted = {option: name for option, name in (("by", plan.tile_by), ("reader", plan.reader)) if name}
    cases.absent.extend(f"{name} (for tiles)" for name in wanted.values() if column_key(name) not in columns)
    return {
        "lesion": {"folder": plan.tiles / "lesion", "non_lesion": plan.non_lesion},
        "til": {"folder": plan.tiles / "til", "positive": plan.til_class}
        | {option: name for option, name in wanted.items() if column_key(name) in columns},
    }


def _train(ledger: Ledger, plan: TilPlan, key: str, stage: Stage, source: Result, joined: Result) -> Trained:
    def once(name: str, model: str, extra: Result) -> Result:
        options = source | extra | plan.model_dump(include={"mpp", "input_px", "test_share", "seed"})
        options |= {"model": model, "weights": weights_for(plan.weights, [model]), "set": assignments(stage.set)}
        options |= {"trials": stage.trials, "name": f"{plan.name}-{name}", "out": ledger.out / "models" / name}
        return ledger.once(name, extra, partial(train_tiles, **options, device=str(ledger.placement.own_device)))

    main = once(key, stage.model, joined)
    return Trained(stage, main, {title: once(f"{key}-{model}", model, {}) for title, model in stage.ablations.items()})


def _index(ledger: Ledger, cases: TilCases, uri: str, table: Path) -> Result:
    """Not a recorded step: `til` resumes by itself."""
    say("== index")
    plan = cases.plan
    options: Result = {
        "by": next(iter(cases.present(*plan.by)), None),
        "manual": next(iter(cases.present(plan.manual)), None),
    }
    if plan.outlines and plan.til.model.lower().startswith("g-til-cnn"):
        options |= {"outlines": plan.outlines, "outlined": plan.til_class}
    try:
        return til(
            uri,
            list(cases.batch.files.values()),
            table=table,
            out=ledger.out / "til.csv",
            **options,
            device=str(ledger.placement.own_device),
        )
    except PartialFailureError as error:
        if not error.result["slides"]:
            raise
        return error.result


def _survival(ledger: Ledger, cases: TilCases, name: str, table: Path, index: str) -> Result:
    say(f"== survival: {name}")
    plan = cases.plan
    covariates, against = cases.present(*cases.table.columns(plan.covariates)), cases.present(plan.against)
    options = plan.endpoints[name].model_dump() | plan.model_dump(include={"cut", "seed"})
    options |= {"covariates": covariates, "against": next(iter(against), None)}
    options |= {"categorical": [column for column in plan.categorical if column in (*covariates, *against)]}
    try:
        return survival(
            table, join=index, marker="til_index", out=ledger.out / name, name=f"{plan.name}-{name}", **options
        )
    except PartialFailureError as error:  # its report says why no model is registered
        return error.result
