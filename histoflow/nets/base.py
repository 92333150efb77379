"""What every multiple-instance network takes and offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

Criterion = Callable[[Tensor], Tensor]
"""From a batch's logits to its loss; the labels and class weights are inside."""


class Packed(NamedTuple):
    """Several bags end to end. With no padding, no bag can affect another."""

    features: Tensor
    """(tiles, width)"""
    positions: Tensor | None
    """(tiles, 2), each slide scaled to [0, 1]."""
    lengths: list[int]

    def to(self, device: torch.device) -> "Packed":
        return Packed(
            self.features.to(device), None if self.positions is None else self.positions.to(device), self.lengths
        )


def pack(bags: Sequence[Packed]) -> Packed:
    positions = [bag.positions for bag in bags if bag.positions is not None]
    lengths = [length for bag in bags for length in bag.lengths]
    return Packed(torch.cat([bag.features for bag in bags]), torch.cat(positions) if positions else None, lengths)


class MilNet(nn.Module, ABC):
    """Built as `Net(width, outputs, **settings)`. Two classes have one output, a logit; more have one each."""

    uses_positions: ClassVar[bool] = False

    @abstractmethod
    def forward(self, bags: Packed) -> Tensor:
        """Logits (bags, outputs)."""

    def loss(self, bags: Packed, criterion: Criterion) -> Tensor:
        return criterion(self(bags))


def attention_pool(scores: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    """For each bag, the sum of its `values` (tiles, d) weighted by the softmax of its `scores` (tiles,)."""
    bags = zip(scores.split(lengths), values.split(lengths), strict=True)
    return torch.stack([score.softmax(dim=0) @ value for score, value in bags])
