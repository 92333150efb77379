"""`evaluate`: a stored model on patients that it has not seen."""

from pathlib import Path
from typing import Annotated

from histoflow.workflows import options
from histoflow.workflows.options import Result, as_paths, command


@command
def evaluate(
    uri: options.Uri,
    table: options.Table,
    *,
    features: Annotated[options.Paths, "folder of bags; one for each backbone of an ensemble"],
    by: Annotated[str | None, "also score each value of this column, such as cohort or site"] = None,
    out: options.OutFolder = None,
    target: Annotated[str | None, "the label column, if it is not named as it was in training"] = None,
    different_people: Annotated[bool, "declare that nobody here was in training, even where an ID is the same"] = False,
    device: options.Device = "auto",
) -> Result:
    """Score a model on a labelled cohort.

    If the table has a split column, only its test rows are scored. A patient that the model has seen is refused.
    """
    from histoflow.hardware import pick_device
    from histoflow.inference.storage import load_model
    from histoflow.tracking.models import locate_model
    from histoflow.workflows.evaluation import run_evaluation
    from histoflow.workflows.inputs import check_out_folder, read_labelled

    folder = Path(out) if out else None
    check_out_folder(folder, Path(table))
    with locate_model(str(uri)) as located:
        model = load_model(located.folder, pick_device(device))
    model.require_patient_model(uri)
    data = read_labelled(Path(table), as_paths(features), target or model.config.target)
    return run_evaluation(model, located, data, by=by, out=folder, different_people=different_people)
