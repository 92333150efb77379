"""From whole-slide images to a promoted, served model. Each function here is also a command."""

import os

from histoflow.errors import HistoflowError, PartialFailureError, ReportedError
from histoflow.version import __version__
from histoflow.workflows.check import check
from histoflow.workflows.compare import compare
from histoflow.workflows.crossval import crossval
from histoflow.workflows.demo import demo
from histoflow.workflows.drift import drift
from histoflow.workflows.ensemble import ensemble
from histoflow.workflows.evaluate import evaluate
from histoflow.workflows.explain import explain
from histoflow.workflows.extract import extract
from histoflow.workflows.models import models
from histoflow.workflows.predict import predict
from histoflow.workflows.promote import promote
from histoflow.workflows.readings import readings
from histoflow.workflows.review import review
from histoflow.workflows.rollback import rollback
from histoflow.workflows.study import study
from histoflow.workflows.survival import survival
from histoflow.workflows.til import til
from histoflow.workflows.train import train
from histoflow.workflows.train_tiles import train_tiles
from histoflow.workflows.ui import ui

# Both libraries read these when first imported, which the modules above put off until a call.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "HistoflowError",
    "PartialFailureError",
    "ReportedError",
    "__version__",
    "check",
    "compare",
    "crossval",
    "demo",
    "drift",
    "ensemble",
    "evaluate",
    "explain",
    "extract",
    "models",
    "predict",
    "promote",
    "readings",
    "review",
    "rollback",
    "study",
    "survival",
    "til",
    "train",
    "train_tiles",
    "ui",
]
