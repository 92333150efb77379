"""A network between its input scaling and its class probabilities."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from histoflow.errors import HistoflowError, one_line
from histoflow.nets.base import Criterion, MilNet, Packed, class_logits

_LONE_TILES_AT_ONCE = 1024


class Classifier(nn.Module):
    mean: Tensor
    scale: Tensor

    def __init__(self, architecture: str, width: int, classes: int, settings: dict[str, Any]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        try:
            self.net = network_class(architecture)(width, 1 if classes == 2 else classes, **settings)
        except (TypeError, ValueError, RuntimeError) as error:
            raise HistoflowError(f"bad settings for {architecture}: {one_line(error)}") from error

    def scaled(self, bags: Packed) -> Packed:
        bags = bags.to(self.mean.device)
        return bags._replace(features=(bags.features - self.mean).div_(self.scale))

    def loss(self, bags: Packed, criterion: Criterion) -> Tensor:
        return self.net.loss(self.scaled(bags), criterion)

    @torch.inference_mode()
    def probabilities(self, bags: Packed) -> Tensor:
        """(bags, classes) on the CPU. The softmax is in float64, so that confident cases keep their order."""
        return class_logits(self.net(self.scaled(bags))).cpu().double().softmax(dim=1)

    @torch.inference_mode()
    def tile_probabilities(self, bag: Packed) -> Tensor:
        """(tiles, classes): each tile as if it were a whole bag."""
        parts = []
        for start in range(0, len(bag.features), _LONE_TILES_AT_ONCE):
            rows = slice(start, start + _LONE_TILES_AT_ONCE)
            part = Packed(
                bag.features[rows], None if bag.positions is None else bag.positions[rows], [len(bag.features[rows])]
            )
            parts.append(class_logits(self.net.alone(self.scaled(part))).cpu())
        return torch.cat(parts).double().softmax(dim=1)

    @torch.inference_mode()
    def attention(self, bag: Packed, shown: int) -> Tensor:
        return self.net.attention(self.scaled(bag), shown).cpu().double()


def network_class(architecture: str) -> type[MilNet]:
    """`mean_pool` is the class `MeanPool` in `nets/mean_pool.py`."""
    try:
        module = importlib.import_module(f"histoflow.nets.{architecture}")
        return getattr(module, architecture.title().replace("_", ""))
    except (ModuleNotFoundError, AttributeError) as error:
        raise HistoflowError(f"unknown architecture '{architecture}'; a newer histoflow may have it") from error
