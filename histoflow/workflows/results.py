"""Putting a job's model, scores and files into its run, and into the user's folder."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from histoflow.files import write_json
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions
from histoflow.reports.files import flat_metrics, write_csv
from histoflow.reports.plots import save_plots
from histoflow.stats.bootstrap import Estimate
from histoflow.tracking.models import log_model
from histoflow.tracking.registry import register
from histoflow.tracking.runs import Dataset, Run
from histoflow.workflows.options import Result

FILES = ("predictions.csv", "metrics.json", "roc.png", "precision_recall.png", "confusion.png")


@dataclass(frozen=True)
class Findings:
    predictions: Predictions | None
    """For held-out patients, if there are any."""
    scores: Mapping[str, Estimate] = field(default_factory=dict)
    tables: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    """Further CSV files, by name."""


def publish_model(run: Run, model: Model, name: str | None, findings: Findings, dataset: Dataset | None) -> Result:
    model_id = log_model(run, model)
    metrics = flat_metrics(findings.scores)
    run.log_metrics(metrics, model_id=model_id, dataset=dataset)
    result = {"model_uri": f"models:/{model_id}", "model_id": model_id, "takes_slides": model.takes_slides}
    if name is None:
        return result
    config = model.config
    members = ", ".join(dict.fromkeys(f"{member.architecture} on {member.input}" for member in config.members))
    version = register(
        run, name, model_id, metrics, f"Predicts {config.target} ({', '.join(config.classes)}): {members}"[:4000]
    )
    return result | {"model_uri": f"models:/{name}/{version}", "name": name, "version": version}


def publish_findings(run: Run, findings: Findings, out: Path | None) -> Result:
    metrics = flat_metrics(findings.scores)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for file, rows in findings.tables.items():
            write_csv(folder / file, rows)
        if findings.predictions:
            write_csv(folder / "predictions.csv", findings.predictions.rows())
            write_json(folder / "metrics.json", metrics)
            save_plots(findings.predictions, findings.scores, folder)
        run.log_folder(folder)
        if out:
            out.mkdir(parents=True, exist_ok=True)
            for file in FILES:  # an earlier job's results must not pass for this one's
                (out / file).unlink(missing_ok=True)
            for written in folder.iterdir():
                shutil.copyfile(written, out / written.name)
    return {"metrics": metrics, "run_id": run.id} | ({"out": str(out.absolute())} if out else {})


def describe_task(target: str, classes: Sequence[str]) -> Result:
    return {"target": target, "classes": list(classes)} | ({"positive_class": classes[1]} if len(classes) == 2 else {})
