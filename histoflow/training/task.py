"""What the training loop needs from a learning problem."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from histoflow.nets.base import Criterion
from histoflow.nets.classifier import class_logits
from histoflow.stats.metrics import auroc
from histoflow.training.variants import Variant


class Task(Protocol):
    """Holds training and validation data only, so nothing that is fitted can depend on a test label."""

    @property
    def digest(self) -> str:
        """Changes whenever the data does."""

    def build(self, variant: Variant) -> nn.Module: ...

    def steps(self, model: nn.Module, variant: Variant, rng: np.random.Generator) -> Iterator[Iterator[Tensor]]:
        """One epoch. Each step yields the parts of its loss one by one, so that only one part is in memory."""

    def validate(self, model: nn.Module) -> dict[str, float]:
        """`val_auroc` and `val_loss`."""


def class_weights(labels: np.ndarray, classes: int) -> np.ndarray:
    """Weights under which the classes present count equally, and the mean case has weight 1."""
    counts = np.bincount(labels, minlength=classes)
    return len(labels) / (np.count_nonzero(counts) * np.maximum(counts, 1))


def weighted_criterion(labels: np.ndarray, weights: np.ndarray, batch_size: int) -> Criterion:
    """Divided by the batch size and not by the sum of weights, which would cancel them in a batch of one."""

    def criterion(outputs: Tensor) -> Tensor:
        logits = class_logits(outputs.float())
        truth = torch.as_tensor(labels, device=logits.device)
        return functional.cross_entropy(logits, truth, logits.new_tensor(weights), reduction="sum") / batch_size

    return criterion


def validation_scores(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    losses = -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-15))
    weights = class_weights(labels, probabilities.shape[1])[labels]
    return {"val_auroc": auroc(labels, probabilities), "val_loss": float(np.mean(weights * losses))}
