"""Where on a patient's slides a model's answer comes from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from histoflow.errors import HistoflowError
from histoflow.features.bags import Bag
from histoflow.inference.model import Model
from histoflow.stats.metrics import predicted_classes

REVIEW_POOL = 100
REVIEW_TILES = 5


@dataclass(frozen=True)
class Explanation:
    """Arrays have a row a tile, with the patient's slides end to end."""

    probabilities: np.ndarray
    predicted: int
    shown: int
    """The class that `attention` is about, and whose column of `scores` the map shows."""
    attention: np.ndarray
    scores: np.ndarray
    """(tiles, classes): each tile passed through the model alone."""
    slices: list[slice]
    """Each slide's rows."""

    def review_tiles(self) -> np.ndarray:
        """The most attended among the tiles that speak most for the predicted class."""
        pool = np.argsort(-self.scores[:, self.predicted], kind="stable")[:REVIEW_POOL]
        return pool[np.argsort(-self.attention[pool], kind="stable")[:REVIEW_TILES]]


def explain_patient(model: Model, slides: Sequence[dict[str, Bag]], shown: int | None, name: str) -> Explanation:
    """By default the class shown is the positive one of two, or the predicted one of more."""
    for first, *others in (bags.values() for bags in slides):
        if any(_places(bag) != _places(first) for bag in others):
            raise HistoflowError(f"{name}: the ensemble's members cut different tiles; explain each member instead")
    case = {key: [bags[key] for bags in slides] for key in slides[0]}
    probabilities = model.probabilities(case)
    predicted = int(predicted_classes(probabilities[None], model.config.threshold)[0])
    if shown is None:
        shown = 1 if len(probabilities) == 2 else predicted
    ends = np.cumsum([0, *(len(bag.features) for bag in next(iter(case.values())))]).tolist()
    slices = list(map(slice, ends[:-1], ends[1:]))
    return Explanation(
        probabilities, predicted, shown, model.attention(case, shown), model.tile_probabilities(case), slices
    )


def _places(bag: Bag) -> list[list[float]] | int:
    return len(bag.features) if bag.coords is None else bag.coords.tolist()
