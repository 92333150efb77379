"""`train-tiles`: a tile classifier, such as a tumour detector."""

import tempfile
from pathlib import Path
from typing import Annotated

from annotated_types import Interval

from histoflow.errors import HistoflowError
from histoflow.workflows import options
from histoflow.workflows.options import PathLike, Paths, Result, Words, as_paths, as_words, check_model_name, command


@command
def train_tiles(
    folder: Annotated[Paths, "FOLDER/<class>/<image> or, with --outlines, slides and folders of them"],
    *,
    model: Annotated[Words, "a backbone, frozen; NAME-finetuned trains all of it. Repeat it to compare"] = "resnet50",
    name: options.Name = None,
    out: options.OutFolder = None,
    positive: Annotated[Words, "the class to detect, against all the others; repeatable"] = (),
    outlines: Annotated[
        PathLike | None, "folder of QuPath, ASAP or ImageScope outlines, named after the slides"
    ] = None,
    outside: Annotated[str | None, "the class of tissue outside every outline"] = None,
    table: Annotated[PathLike | None, "tiles' path and group; with --outlines, slide_id and patient_id"] = None,
    tile_px: Annotated[int, Interval(ge=16, le=8192), "with --outlines, a tile's side in pixels"] = 512,
    mpp: Annotated[float | None, Interval(ge=0.05, le=20), "the tiles' microns per pixel (0.5 with --outlines)"] = None,
    stain: options.Stain = "none",
    weights: options.Weights = (),
    input_px: Annotated[
        int | None, Interval(ge=16, le=2048), "resize tiles to this, not the backbone's own size"
    ] = None,
    trials: options.Trials = 0,
    set: options.Settings = (),
    seed: options.Seed = 0,
    device: options.Device = "auto",
) -> Result:
    """Train a tile classifier, such as a tumour detector.

    Tiles are split 8:1:1 with each slide whole. Of several models, the best on the validation tiles is kept.
    """
    from histoflow.cohorts.tile_folders import read_tile_folder
    from histoflow.workflows.inputs import check_out_folder

    check_model_name(name)
    paths = as_paths(folder)
    if len(paths) > 1 and not outlines:
        raise HistoflowError("name one folder, with a subfolder of tiles for each class")
    if outside and not outlines:
        raise HistoflowError("--outside needs --outlines")
    table_path, out_folder = Path(table) if table else None, Path(out) if out else None
    check_out_folder(out_folder, table_path or paths[0])
    found = None if outlines else read_tile_folder(paths[0], table_path)

    from histoflow.cohorts.outlined import Cutting, cut_outlined
    from histoflow.hardware import pick_device
    from histoflow.workflows.tile_jobs import TileJob, read_candidates, run_tile_training

    candidates = read_candidates(as_words(model), as_words(weights), as_words(set))
    job = TileJob(candidates, mpp or (0.5 if outlines else None), stain, input_px, trials, seed, pick_device(device))
    with tempfile.TemporaryDirectory(prefix=".histoflow-tiles-", dir=".") as scratch:
        cutting = Cutting(tile_px, mpp or 0.5, outside)
        found = found or cut_outlined(paths, Path(outlines or ""), table_path, cutting, Path(scratch))
        return run_tile_training(job, found, as_words(positive), name=name, out=out_folder)
