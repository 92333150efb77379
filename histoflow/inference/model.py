"""A fitted model with its whole recipe. Training, `predict` and the server all get their probabilities here."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from histoflow.errors import HistoflowError
from histoflow.features.bags import Bag
from histoflow.features.recipe import Recipe, describe, same_recipe
from histoflow.inference.config import Input, ModelConfig
from histoflow.nets.classifier import Classifier
from histoflow.nets.inputs import patient_input
from histoflow.progress import OnProgress
from histoflow.slides.slide import Slide

if TYPE_CHECKING:
    from histoflow.features.pipeline import Extractor

Case = Mapping[str, Sequence[Bag]]
"""One patient's bags, by the name of the input that they are for."""


class Model:
    """`recipe_files` holds each backbone's weights by digest. Without them the model takes bags only."""

    def __init__(
        self, config: ModelConfig, classifiers: Sequence[Classifier], recipe_files: Mapping[str, Path]
    ) -> None:
        self.config, self.classifiers, self.recipe_files = config, list(classifiers), dict(recipe_files)
        self._extractor: Extractor | None = None
        self._extractor_lock = threading.Lock()

    @property
    def device(self) -> torch.device:
        return self.classifiers[0].mean.device

    @property
    def takes_slides(self) -> bool:
        return all(each.recipe and each.recipe.weights in self.recipe_files for each in self.config.inputs)

    def probabilities(self, case: Case) -> np.ndarray:
        """One probability per class: the mean over members."""
        total = np.zeros(len(self.config.classes))
        for member, classifier in zip(self.config.members, self.classifiers, strict=True):
            bags = patient_input(case[member.input], with_positions=member.with_positions)
            total += member.weight * classifier.probabilities(bags)[0].numpy()
        if not np.isfinite(total).all():
            raise HistoflowError("the features are far outside the range that the model was trained on")
        return total

    def input_for(self, bag: Bag, source: object, hint: str | None = None) -> Input:
        """The input that this bag was made for. `hint` names it where bags without a recipe cannot be told apart."""
        width = bag.features.shape[1]
        fitting = [each for each in self.config.inputs if same_recipe(each.recipe, bag.recipe) and each.width == width]
        if not fitting:
            wanted = " or ".join(map(str, self.config.inputs))
            raise HistoflowError(
                f"{source}: has {width} features from {describe(bag.recipe)}, but the model takes {wanted}"
            )
        chosen = fitting if len(fitting) == 1 else [each for each in fitting if each.name == hint]
        if not chosen:
            names = ", ".join(each.name for each in fitting)
            raise HistoflowError(f"{source}: has no recipe and could be for any of {names}; name its folder after one")
        if bag.coords is None and any(m.with_positions and m.input == chosen[0].name for m in self.config.members):
            raise HistoflowError(f"{source}: has no coords, but the model was trained with tile positions")
        return chosen[0]

    def bags_from_slide(self, path: Path, mpp: float | None, on_progress: OnProgress | None = None) -> dict[str, Bag]:
        """A bag for each input, exactly as `extract` would write it."""
        if not self.takes_slides:
            raise HistoflowError(
                f"{path}: this model takes bags only, as it holds no backbone to turn a slide into one"
            )
        recipes: dict[str, Recipe] = {each.name: each.recipe for each in self.config.inputs if each.recipe}
        with Slide(path, mpp) as slide:
            extracted = self._ready_extractor().extract(slide, list(recipes.values()), on_progress)
        return {name: extracted[recipe.key][0] for name, recipe in recipes.items()}

    def _ready_extractor(self) -> "Extractor":
        # timm takes seconds to import, and a model that is only given bags never needs it.
        from histoflow.features.backbones import read_backbone
        from histoflow.features.pipeline import Extractor, Source

        with self._extractor_lock:
            if self._extractor is None:
                sources = [
                    Source(
                        each.recipe,
                        read_backbone(self.recipe_files[each.recipe.weights], each.recipe),
                        each.full_precision,
                    )
                    for each in self.config.inputs
                    if each.recipe
                ]
                self._extractor = Extractor(sources, self.device)
            return self._extractor
