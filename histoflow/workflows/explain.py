"""`explain`: maps of where a model looked and what it saw."""

from pathlib import Path
from typing import Annotated

from histoflow.workflows import options, table_options
from histoflow.workflows.options import PathLike, Paths, Result, as_paths, command


@command
def explain(
    uri: options.Uri,
    inputs: Annotated[Paths, "slides, or folders of them; add their bags to skip extraction"],
    *,
    out: Annotated[PathLike, "folder for the maps and the review tiles"],
    table: Annotated[PathLike | None, "table that groups slides into patients, with labels, covariates and mpp"] = None,
    target: Annotated[str | None, "which of the model's targets to explain (default: the first)"] = None,
    show: Annotated[str | None, "the class to map (default: the positive one of two, or the predicted one)"] = None,
    slide_mpp: options.SlideMpp = None,
    join: table_options.Join = (),
    column: table_options.Column = (),
    sheet: table_options.Sheet = (),
    device: options.Device = "auto",
) -> Result:
    """Draw tumour, attention and score maps, and pick tiles for a blinded review.

    Each slide also gets its tiles' raw values as CSV, and as GeoJSON for QuPath.
    """
    from histoflow.hardware import pick_device
    from histoflow.inference.storage import load_model
    from histoflow.reports.gallery import refuse_to_lose_readings
    from histoflow.tracking.models import locate_model
    from histoflow.workflows.cases import find_cases
    from histoflow.workflows.explaining import run_explanation
    from histoflow.workflows.inputs import check_out_folder

    source = table_options.table_source(table, join, column, sheet)
    cases = find_cases(as_paths(inputs), source, slide_mpp)
    check_out_folder(Path(out), *source.paths if source else ())
    refuse_to_lose_readings(Path(out))
    with locate_model(str(uri)) as located:
        model = load_model(located.folder, pick_device(device))
        model.require_patient_model(uri)
        return run_explanation(model, located, cases, target, show, Path(out).absolute())
