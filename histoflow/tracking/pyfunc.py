"""The model as MLflow serves it."""

import base64
import io
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.pyfunc import PythonModel, PythonModelContext
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType

from histoflow.errors import HistoflowError, one_line
from histoflow.features.bags import bag_bytes
from histoflow.hardware import pick_device
from histoflow.inference.model import Model
from histoflow.inference.requests import SLIDE_ROOT_VARIABLE, answer, bag_columns
from histoflow.inference.storage import example_bags, example_covariates, load_model
from histoflow.slides.synthetic import draw_tissue

# Every stored model runs this script, so its two names must keep working.
LOADER_SCRIPT = """\
import mlflow

from histoflow.tracking.pyfunc import ServedModel

mlflow.models.set_model(ServedModel())
"""
ARTIFACT_NAME = "histoflow"
_REQUESTS_AT_ONCE = 2


class ServedModel(PythonModel):
    _skip_type_hint_validation = True

    def load_context(self, context: PythonModelContext) -> None:
        self._model = load_model(Path(context.artifacts[ARTIFACT_NAME]), pick_device())
        self._model_id = context.model_config["model_id"]
        self._turn = threading.Semaphore(_REQUESTS_AT_ONCE)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        root = os.environ.get(SLIDE_ROOT_VARIABLE)
        try:
            with self._turn:
                predictions = answer(self._model, model_input.to_dict("records"), Path(root) if root else None)
        # The server answers any other exception with a 400 that hides the cause, whoever is at fault.
        except HistoflowError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        except Exception as error:
            raise MlflowException(f"histoflow failed: {type(error).__name__}: {one_line(error)}") from error
        return pd.DataFrame(predictions.rows()).assign(model_id=self._model_id)


def signature_of(model: Model) -> ModelSignature:
    """Bags are typed as text and arrays as anything: MLflow's own checks are slow, and hide or swallow bad values."""
    config = model.config
    outputs: list[Any] = [ColSpec("string", "imputed")] * bool(config.covariates)
    for target in config.targets:
        if target.classes:
            outputs += [ColSpec("string", f"{target.name}_pred")]
            outputs += [ColSpec("double", f"{target.name}_prob_{name}") for name in target.classes]
            outputs += [ColSpec("string", f"{target.name}_set")]
        else:
            outputs += [ColSpec("double", f"{target.name}_{part}") for part in ("pred", "low", "high")]
    outputs += [ColSpec("boolean", "ood"), ColSpec("double", "ood_score"), ColSpec("string", "model_id")]
    if config.unit == "tile":
        return ModelSignature(Schema([ColSpec("string", "tile")]), Schema(outputs))
    text = ["bag", *(f"bag_{each.name}" for each in config.inputs), "slide", "patient_id"]
    loose = "features", "coords", "mpp", *(each.name for each in config.covariates)
    inputs: list[Any] = [ColSpec("string", name, required=False) for name in text]
    inputs += [ColSpec(AnyType(), name, required=False) for name in loose]
    return ModelSignature(Schema(inputs), Schema([ColSpec("string", "patient_id"), *outputs]))


def input_example(model: Model) -> pd.DataFrame:
    if model.config.unit == "tile":
        image = io.BytesIO()
        draw_tissue(np.random.default_rng(0), 96, nucleus_px=9, nuclei_per_megapixel=1500).save(image, "PNG")
        return pd.DataFrame({"tile": [base64.b64encode(image.getvalue()).decode()]})
    columns = bag_columns(model)
    row = {columns[name]: base64.b64encode(bag_bytes(bag)).decode() for name, bag in example_bags(model).items()}
    return pd.DataFrame([row | example_covariates(model)])
