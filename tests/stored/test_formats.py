"""Files that earlier versions wrote, from synthetic data. They are never regenerated."""

import json
from pathlib import Path

import pytest
import torch

from histoflow.features.bags import read_bag
from histoflow.inference.storage import load_model

HERE = Path(__file__).parent


def test_a_model_and_a_bag_of_format_1_give_the_answer_stored_with_them():
    model, bag = load_model(HERE / "format-1", torch.device("cpu")), read_bag(HERE / "format-1/example/resnet18.h5")
    assert (bag.recipe.stain, bag.recipe.detector.kept_class, bag.recipe.mpp) == ("macenko", "tumour", 0.5)
    expected = json.loads((HERE / "format-1/example/probabilities.json").read_text())
    assert model.probabilities({model.input_for(bag, "").name: [bag]}) == pytest.approx(expected, abs=1e-6)
