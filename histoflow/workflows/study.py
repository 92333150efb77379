"""`study`: many models, ablations and cohorts from one file, ending in one report."""

from pathlib import Path
from typing import Annotated

from histoflow.workflows import options
from histoflow.workflows.options import PathLike, Paths, Result, Words, as_paths, as_words, command


@command
def study(
    definition: Annotated[
        PathLike, "a study's YAML file, or a shipped one: ctmil-paper, ctmil-small, deeppmd-paper, from-bags"
    ],
    *,
    out: Annotated[PathLike | None, "folder for bags, predictions and report.html (default: the study's name)"] = None,
    table: Annotated[PathLike | None, "the table of all cohorts"] = None,
    slides: Annotated[Paths, "folder of slides; repeatable"] = (),
    features: Annotated[Paths, "folder of existing bags, in place of slides and backbones; repeatable"] = (),
    tiles: Annotated[PathLike | None, "folder of labelled tiles to train the detector on"] = None,
    detector: Annotated[str | None, "a trained detector's URI, in place of training one"] = None,
    target: options.Targets = (),
    covariates: options.Covariates = (),
    group: options.Group = None,
    by: options.By = (),
    outlines: Annotated[PathLike | None, "folder of tumour outlines, to score attention against"] = None,
    development: Annotated[Words, "the cohort to train on; the table's other cohorts are external. Repeatable"] = (),
    name: Annotated[str | None, "the start of every registered model's name"] = None,
    weights: options.Weights = (),
    device: options.Device = "auto",
) -> Result:
    """Run a whole study, register every model, and write one HTML report.

    Options replace what the file says. Run again after an interruption, it carries on.
    """
    from histoflow.workflows.studies.plan import read_plan

    given = {
        "table": table and Path(table).absolute(),
        "slides": slides and [path.absolute() for path in as_paths(slides)],
        "features": features and [path.absolute() for path in as_paths(features)],
        "target": as_words(target),
        "covariates": as_words(covariates),
        "group": group,
        "by": as_words(by),
        "outlines": outlines and Path(outlines).absolute(),
        "development": as_words(development),
        "name": name,
        "weights": as_words(weights),
    }
    plan = read_plan(str(definition), {key: value for key, value in given.items() if value}, tiles, detector)

    from histoflow.workflows.studies.running import run_study

    return run_study(plan, Path(out or plan.name).absolute(), device)
