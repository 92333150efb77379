"""The model as MLflow serves it."""

import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import PythonModel, PythonModelContext

from histoflow.errors import HistoflowError, one_line
from histoflow.hardware import pick_device
from histoflow.inference.kinds import answer_any, load_any
from histoflow.inference.requests import SLIDE_ROOT_VARIABLE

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
        self._model = load_any(Path(context.artifacts[ARTIFACT_NAME]), pick_device())
        self._model_id = context.model_config["model_id"]
        self._turn = threading.Semaphore(_REQUESTS_AT_ONCE)

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        root = os.environ.get(SLIDE_ROOT_VARIABLE)
        try:
            with self._turn:
                predictions = answer_any(self._model, model_input.to_dict("records"), Path(root) if root else None)
        # The server answers any other exception with a 400 that hides the cause, whoever is at fault.
        except HistoflowError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from error
        except Exception as error:
            raise MlflowException(f"histoflow failed: {type(error).__name__}: {one_line(error)}") from error
        return pd.DataFrame(predictions).replace({np.nan: None}).assign(model_id=self._model_id)
