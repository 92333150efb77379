"""From the user's choice of backbones, weights and detector to recipes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from histoflow.errors import HistoflowError, listed
from histoflow.features.backbones import Backbone, catalog_entry, pretrained_backbone
from histoflow.features.detector import DetectorHead
from histoflow.features.recipe import Detector, Recipe
from histoflow.features.sources import Source, look_of
from histoflow.progress import say
from histoflow.workflows.options import PathLike

_SPAN_TOLERANCE = 0.1


def make_sources(
    backbones: Sequence[str],
    weights: Sequence[str],
    tiling: Mapping[str, Any],
    input_px: int | None,
    stain: Literal["none", "macenko"],
    detector_uri: PathLike | None,
    full_precision: bool,
) -> list[Source]:
    files = weight_files(backbones, weights)
    detector, parts = _detector(str(detector_uri), tiling["tile_px"] * tiling["mpp"]) if detector_uri else (None, {})
    sources = []
    for name in dict.fromkeys(backbones):
        backbone = pretrained_backbone(name, files[name])
        recipe = Recipe(**look_of(backbone, input_px, stain).model_dump() | dict(tiling), detector=detector)
        sources.append(Source(recipe, parts | {backbone.digest: backbone}, full_precision))
    return sources


def weight_files(backbones: Sequence[str], weights: Sequence[str]) -> dict[str, Path | None]:
    """Each backbone's local file, from values of the form FILE or NAME=FILE."""
    short_names = {name: catalog_entry(name)[0] for name in backbones}
    files = {}
    for text in weights:
        name, equals, file = text.partition("=")
        if Path(text).exists() or not equals:
            if len(short_names) > 1:
                raise HistoflowError(f"--weights {text}: with several backbones, say which it is for, as NAME=FILE")
            name, file = backbones[0], text
        if (short_name := catalog_entry(name)[0]) not in short_names.values():
            raise HistoflowError(f"--weights {text}: '{name}' is not among the backbones, {listed(backbones)}")
        files[short_name] = Path(file).expanduser()
    return {name: files.get(short_name) for name, short_name in short_names.items()}


def _detector(uri: str, microns: float) -> tuple[Detector, dict[str, Backbone | DetectorHead]]:
    from histoflow.inference.storage import load_model
    from histoflow.inference.tiles import as_detector, tile_recipe
    from histoflow.tracking.models import locate_model

    with locate_model(uri) as located:
        model = load_model(located.folder, torch.device("cpu"))
        found = as_detector(model, located.portable_uri)
    own = tile_recipe(model)
    if own.mpp is None:
        say(f"{uri} was trained on tiles of unstated scale; they should span {microns:g} microns, as these do")
    require_span(uri, own, microns)
    return found


def require_span(uri: str, trained: Recipe, microns: float) -> None:
    if trained.mpp and abs(trained.tile_px * trained.mpp / microns - 1) > _SPAN_TOLERANCE:
        raise HistoflowError(
            f"{uri} was trained on tiles that span {trained.tile_px * trained.mpp:g} microns, but these span "
            f"{microns:g}; use --tile-px {trained.tile_px} --mpp {trained.mpp:g}"
        )
