"""What every multiple-instance network takes and offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Criterion:
    """Class-weighted cross-entropy for some of a batch's bags.

    Divided by the batch size and not by the sum of weights, which would cancel them in a batch of one.
    """

    labels: Sequence[int]
    class_weights: Sequence[float]
    batch_size: int

    def __call__(self, outputs: Tensor) -> Tensor:
        return self.inherited(outputs, [1] * len(self.labels))

    def inherited(self, outputs: Tensor, lengths: list[int]) -> Tensor:
        """For an output per tile, each with its bag's label. Bags count equally, whatever their size."""
        logits, sizes = class_logits(outputs.float()), torch.tensor(lengths, device=outputs.device)
        truth = sizes.new_tensor(self.labels).repeat_interleave(sizes, output_size=len(logits))
        losses = functional.cross_entropy(logits, truth, logits.new_tensor(self.class_weights), reduction="none")
        return (losses / sizes.repeat_interleave(sizes, output_size=len(logits))).sum() / self.batch_size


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

    def attention(self, bag: Packed, shown: int) -> Tensor:
        """Each tile's share of one bag's pooling for the class `shown`. They sum to 1, and by default are equal."""
        return bag.features.new_full((len(bag.features),), 1 / len(bag.features))

    def alone(self, bag: Packed) -> Tensor:
        """Logits (tiles, outputs) of each tile passed through the network as a bag of its own."""
        return self(bag._replace(lengths=[1] * len(bag.features)))


def class_logits(outputs: Tensor) -> Tensor:
    """One logit z becomes (0, z), whose softmax is the sigmoid and whose cross-entropy is the binary one."""
    return functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def attention_pool(scores: Tensor, values: Tensor, lengths: list[int]) -> Tensor:
    """For each bag, the sum of its `values` (tiles, d) weighted by the softmax of its `scores` (tiles,)."""
    bags = zip(scores.split(lengths), values.split(lengths), strict=True)
    return torch.stack([score.softmax(dim=0) @ value for score, value in bags])
