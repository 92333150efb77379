"""Mean pooling: z = Linear(mean_i h_i)."""

import torch
from torch import Tensor, nn

from histoflow.nets.base import MilNet, Packed


class MeanPool(MilNet):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)  # a linear model has no symmetry to break, so a random start is only noise

    def forward(self, bags: Packed) -> Tensor:
        return self.head(torch.stack([bag.mean(dim=0) for bag in bags.features.split(bags.lengths)]))
