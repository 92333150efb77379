"""A fitted model with its whole recipe. Training, `predict` and the server all get their probabilities here."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

from histoflow.errors import HistoflowError
from histoflow.features.bags import Bag
from histoflow.features.recipe import Recipe, describe, same_recipe
from histoflow.inference.config import Input, ModelConfig
from histoflow.nets.base import Packed
from histoflow.nets.classifier import Classifier
from histoflow.nets.inputs import patient_input
from histoflow.progress import OnProgress
from histoflow.slides.slide import Slide

if TYPE_CHECKING:
    from histoflow.features.pipeline import Extracted, Extractor
    from histoflow.features.sources import Source

Case = Mapping[str, Sequence[Bag]]
"""One patient's bags, by the name of the input that they are for."""


class Model:
    """`recipe_files` holds the recipes' networks by digest. Without them the model takes bags only."""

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
        recipes = [each.recipe for each in self.config.inputs]
        return self.config.unit == "patient" and all(r and set(r.digests) <= self.recipe_files.keys() for r in recipes)

    def require_patient_model(self, uri: object) -> None:
        if self.config.unit != "patient":
            raise HistoflowError(
                f"{uri}: this is a tile model; use it with `predict` on tiles, or `extract --detector`"
            )

    def probabilities(self, case: Case) -> np.ndarray:
        """One probability per class: the mean over members."""
        return self._mean(case, lambda classifier, bag: classifier.probabilities(bag)[0])

    def tile_probabilities(self, case: Case) -> np.ndarray:
        """(tiles, classes): each tile passed through the model alone."""
        return self._mean(case, Classifier.tile_probabilities)

    def attention(self, case: Case, shown: int) -> np.ndarray:
        """Each tile's share of the pooling, in the order of the case's slides and their tiles."""
        return self._mean(case, lambda classifier, bag: classifier.attention(bag, shown))

    def _mean(self, case: Case, output: Callable[[Classifier, Packed], torch.Tensor]) -> np.ndarray:
        parts = [
            member.weight
            * output(classifier, patient_input(case[member.input], with_positions=member.with_positions)).numpy()
            for member, classifier in zip(self.config.members, self.classifiers, strict=True)
        ]
        if not np.isfinite(total := np.sum(parts, axis=0)).all():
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

    def extract(self, path: Path, mpp: float | None, on_progress: OnProgress | None = None) -> dict[str, "Extracted"]:
        """A bag for each input, exactly as the `extract` command would write it."""
        if not self.takes_slides:
            raise HistoflowError(
                f"{path}: this model takes bags only, as it holds no backbone to turn a slide into one"
            )
        recipes: dict[str, Recipe] = {each.name: each.recipe for each in self.config.inputs if each.recipe}
        with Slide(path, mpp) as slide:
            extracted = self.extractor().extract(slide, list(recipes.values()), on_progress)
        return {name: extracted[recipe.key] for name, recipe in recipes.items()}

    def sources(self) -> list["Source"]:
        # timm takes seconds to import, and a model that is only given bags never needs it.
        from histoflow.features.sources import read_source

        try:
            return [
                read_source(each.recipe, self.recipe_files, each.full_precision)
                for each in self.config.inputs
                if each.recipe
            ]
        except KeyError as error:
            raise HistoflowError(f"the model lacks its file recipe/{error.args[0]}.safetensors") from error

    def extractor(self) -> "Extractor":
        from histoflow.features.pipeline import Extractor

        with self._extractor_lock:
            self._extractor = self._extractor or Extractor(self.sources(), self.device)
            return self._extractor
