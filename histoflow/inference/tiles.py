"""Tile models: classifying loose tiles, and becoming a detector."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from histoflow.errors import HistoflowError
from histoflow.features.bags import Bag
from histoflow.features.detector import DetectorHead
from histoflow.features.images import Tile
from histoflow.features.recipe import Detector, Look, Recipe
from histoflow.inference.model import Model
from histoflow.nets.tile_vote import TileVote

if TYPE_CHECKING:
    from histoflow.features.backbones import Backbone


def classify_tiles(model: Model, tiles: Sequence[Tile]) -> np.ndarray:
    """(tiles, classes)"""
    from histoflow.features.loose import LooseTiles

    recipe, extractor = tile_recipe(model), model.extractor()
    features = LooseTiles(tiles, recipe, extractor.encoder(recipe).crop).features(extractor)
    return model.tile_probabilities({model.config.inputs[0].name: [Bag(features)]})


def as_detector(model: Model, uri: str) -> tuple[Detector, dict[str, "Backbone | DetectorHead"]]:
    """The detector's entry for a recipe, and its networks by digest."""
    config, classifier = model.config, model.classifiers[0].cpu()
    if config.unit != "tile" or len(config.classes) != 2 or not isinstance(classifier.net, TileVote):
        raise HistoflowError(f"{uri}: a detector is a two-class model from `train-tiles`; --positive makes two of many")
    layer = classifier.net.head.requires_grad_(False)
    weight = layer.weight.double().numpy() / classifier.scale.double().numpy()
    bias = layer.bias.double().numpy() - weight @ classifier.mean.double().numpy()
    head = DetectorHead(np.concatenate([0 * weight, weight]), np.append(0.0, bias))
    look = tile_recipe(model).model_dump(include=set(Look.model_fields))
    detector = Detector(
        **look, uri=uri, head=head.digest, keep=1, kept_class=config.classes[1], threshold=config.threshold
    )
    return detector, {**model.sources()[0].parts, head.digest: head}


def tile_recipe(model: Model) -> Recipe:
    recipe = model.config.inputs[0].recipe
    assert recipe is not None, "a tile model is always stored with its recipe"
    return recipe
