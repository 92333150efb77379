"""What every shipped variant must do."""

import pytest
import torch

from histoflow.catalog import SHIPPED
from histoflow.nets.base import Criterion, Packed, pack
from histoflow.nets.classifier import Classifier
from histoflow.training.variants import load_variant

pytestmark = pytest.mark.parametrize("name", [path.stem for path in sorted(SHIPPED.glob("models/mil/*.yaml"))])


def build(name, classes):
    torch.manual_seed(0)
    variant = load_variant(name)
    model = Classifier(variant.architecture, 10, classes, variant.network)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)  # some heads start at zero
    return model


def bag(tiles):
    return Packed(torch.randn(tiles, 10), torch.rand(tiles, 2), [tiles])


@pytest.mark.parametrize("classes", [2, 4])
def test_a_score_does_not_depend_on_batch_neighbours(name, classes):
    model, bags = build(name, classes).eval(), [bag(1), bag(3), bag(40)]
    together = model.probabilities(pack(bags))
    assert together.shape == (3, classes)
    assert together[:, 0].unique().numel() == 3
    torch.testing.assert_close(together.sum(dim=1), torch.ones(3).double())
    torch.testing.assert_close(together, torch.cat([model.probabilities(each) for each in bags]), atol=1e-5, rtol=0)


def test_the_loss_reaches_every_parameter(name):
    model = build(name, 3)
    model.loss(pack([bag(5), bag(1)]), Criterion([2, 0], [1, 1, 1], 2)).backward()
    assert [key for key, parameter in model.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize("tiles", [1, 3, 1000])
def test_every_tile_has_a_share_of_attention(name, tiles):
    attention = build(name, 3).eval().attention(bag(tiles), 2)
    assert attention.shape == (tiles,)
    assert attention.min() >= 0
    assert float(attention.sum()) == pytest.approx(1, abs=1e-5)


def test_a_tiles_score_is_its_probability_as_a_bag(name):
    model, tiles = build(name, 2).eval(), [bag(1) for _ in range(4)]
    expected = torch.cat([model.probabilities(tile) for tile in tiles])
    torch.testing.assert_close(model.tile_probabilities(pack(tiles)._replace(lengths=[4])), expected, atol=1e-5, rtol=0)
