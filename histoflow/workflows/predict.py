"""`predict`: probabilities for new slides or bags."""

from pathlib import Path
from typing import Annotated

from histoflow.errors import HistoflowError
from histoflow.workflows import options
from histoflow.workflows.options import PathLike, Paths, Result, as_paths, command


@command
def predict(
    uri: options.Uri,
    inputs: Annotated[Paths, "slides or bags (images for a tile model), or folders to search for them"],
    *,
    out: Annotated[PathLike, "the CSV file to write"],
    table: Annotated[PathLike | None, "table that groups slides into patients, and gives covariates and mpp"] = None,
    device: options.Device = "auto",
) -> Result:
    """Predict for raw slides or bags: a row a slide or, with a table, a row a patient.

    A patient with a slide that fails gets no prediction, and is reported once the others are done.
    """
    if Path(out).suffix.lower() != ".csv" or Path(out).is_dir():
        raise HistoflowError(f"--out {out}: name a .csv file")
    if table and Path(out).resolve() == Path(table).resolve():
        raise HistoflowError(f"--out {out} would overwrite the table; choose another file")
    paths = as_paths(inputs)
    if absent := [path for path in paths if not path.exists()]:
        raise HistoflowError(f"{absent[0]}: no such file or folder")

    from histoflow.hardware import pick_device
    from histoflow.inference.storage import load_model
    from histoflow.tracking.models import locate_model
    from histoflow.workflows.cases import find_cases
    from histoflow.workflows.prediction import run_prediction, run_tile_prediction

    with locate_model(str(uri)) as located:
        model = load_model(located.folder, pick_device(device))
        if model.config.unit == "tile":
            return run_tile_prediction(model, located, paths, Path(out))
        return run_prediction(model, located, find_cases(paths, Path(table) if table else None), Path(out))
