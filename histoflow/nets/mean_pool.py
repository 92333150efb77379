"""Mean pooling: z = Linear(mean_i h_i)."""

from torch import Tensor, nn

from histoflow.nets.base import Packed, PoolingNet, mean_pool


class MeanPool(PoolingNet):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)  # a linear model has no symmetry to break, so a random start is only noise

    def pooled(self, bags: Packed) -> Tensor:
        return mean_pool(bags)
