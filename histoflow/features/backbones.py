"""Pretrained networks that turn a tile into a feature vector."""

import difflib
import hashlib
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from histoflow.catalog import SHIPPED, Record, read_yaml, validated
from histoflow.errors import HistoflowError, listed, one_line
from histoflow.features.recipe import Recipe
from histoflow.files import atomic_write

Colour = tuple[float, float, float]


class BackboneEntry(Record):
    """An entry of `models/backbones.yaml`."""

    source: str
    arguments: dict[str, Any] = {}
    input_px: int | None = None
    mean: Colour | None = None
    std: Colour | None = None


class Blueprint(Record):
    """All that is needed, beside the weights, to rebuild a backbone with no download."""

    architecture: str
    arguments: dict[str, Any]
    input_px: int
    mean: Colour
    std: Colour


@dataclass(frozen=True)
class Backbone:
    name: str
    blueprint: Blueprint
    network: nn.Module

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.blueprint.model_dump_json(include={"mean", "std"}).encode())
        for _, tensor in sorted(self.network.state_dict().items()):
            digest.update(tensor.contiguous().numpy().tobytes())
        return digest.hexdigest()[:16]

    def save(self, path: Path) -> None:
        weights = {key: tensor.contiguous() for key, tensor in self.network.state_dict().items()}
        with atomic_write(path) as temporary:
            save_file(weights, temporary, {"blueprint": self.blueprint.model_dump_json()})


def pretrained_backbone(name: str) -> Backbone:
    """A short name from the catalog, a timm name, or `hf-hub:<id>`. Weights are downloaded on first use."""
    short_name, entry = _entry_for(name)
    try:
        network: Any = timm.create_model(entry.source.removeprefix("timm/"), True, num_classes=0, **entry.arguments)
    except Exception as error:  # timm, the hub client and its HTTP library share no error class
        raise HistoflowError(f"backbone '{name}': cannot load its weights: {one_line(error)}") from error
    record = network.pretrained_cfg
    blueprint = Blueprint(
        architecture=record["architecture"],
        arguments=_hub_arguments(entry.source) | entry.arguments,
        input_px=entry.input_px or record["input_size"][-1],
        mean=entry.mean or record["mean"],
        std=entry.std or record["std"],
    )
    return Backbone(short_name, blueprint, network.eval().requires_grad_(False))


def read_backbone(path: Path, recipe: Recipe) -> Backbone:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata()
        blueprint = Blueprint.model_validate_json(header["blueprint"])
        network = timm.create_model(blueprint.architecture, False, num_classes=0, **blueprint.arguments)
        network.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise HistoflowError(f"{path}: cannot be read as a backbone: {one_line(error)}") from error
    backbone = Backbone(recipe.backbone, blueprint, network.eval().requires_grad_(False))
    if backbone.digest != recipe.weights:
        raise HistoflowError(f"{path}: damaged: these are not the weights that the recipe names")
    return backbone


def _entry_for(name: str) -> tuple[str, BackboneEntry]:
    path = SHIPPED / "models/backbones.yaml"
    catalog = read_yaml(path)
    if name.lower() in catalog:
        return name.lower(), validated(BackboneEntry, catalog[name.lower()], path)
    model = name.removeprefix("timm/")
    if not name.startswith("hf-hub:") and not timm.is_model(model):
        near = difflib.get_close_matches(model, [*catalog, *timm.list_models()], 3)
        hint = f"did you mean {listed(near)}?" if near else f"choose {listed(catalog, len(catalog))} or a timm model"
        raise HistoflowError(f"unknown backbone '{name}': {hint}")
    return re.sub(r"[^a-z0-9_.-]+", "_", model.rpartition("/")[2].lower()), BackboneEntry(source=name)


def _hub_arguments(source: str) -> dict[str, Any]:
    """A hub model's config may change its architecture's defaults."""
    if not source.startswith("hf-hub:"):
        return {}
    arguments = timm.models.load_model_config_from_hf(source.removeprefix("hf-hub:"))[2]
    return {key: value for key, value in arguments.items() if key != "num_classes"}
