"""Files that earlier versions wrote, from synthetic data. They are never regenerated."""

from pathlib import Path

import pytest
import torch

from histoflow.features.bags import read_bag
from histoflow.inference.kinds import check_any, load_any
from histoflow.web.case_pages import panel
from histoflow.web.worklist import Worklist

FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("folder", ["committee", "every-network", "every-target", "til/lesion", "til/til"])
def test_networks_give_the_answers_stored_with_them(folder):
    assert check_any(FORMAT_1 / folder, 1e-5) <= 1e-5


def test_the_other_kinds_of_model_open():
    til = load_any(FORMAT_1 / "til", torch.device("cpu"))
    assert check_any(FORMAT_1 / "cox", 1e-9) <= 1e-9
    assert (til.config.mpp, til.lesion_classes) == (0.24, ["lesion"])


def test_a_bag_keeps_its_recipe():
    recipe = read_bag(FORMAT_1 / "every-network/example/resnet18.h5").recipe
    assert (recipe.stain, recipe.detector.kept_class, recipe.mpp) == ("macenko", "tumour", 0.5)


def test_a_worklist_keeps_its_cases():
    worklist = Worklist(FORMAT_1 / "cases")
    (entry,) = worklist.entries()
    assert entry.findings.sections[0].headline in panel(entry)
    assert len(worklist.maps(entry.id)["coords"]) == entry.findings.tiles
