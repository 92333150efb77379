"""Learning patients' labels from their bags."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from histoflow.cohorts.bagset import BagSet
from histoflow.cohorts.cohort import Patient
from histoflow.files import digest_of
from histoflow.nets.base import Criterion, Packed, pack
from histoflow.nets.classifier import Classifier
from histoflow.nets.inputs import patient_input
from histoflow.nets.tile_vote import TileVote
from histoflow.stats.metrics import youden_threshold
from histoflow.training.task import batch_count, class_weights, validation_scores
from histoflow.training.variants import Variant

_TILES_AT_ONCE = 2048


@dataclass(frozen=True)
class BagTask:
    bags: BagSet
    train: Sequence[Patient]
    val: Sequence[Patient]
    classes: Sequence[str]
    with_positions: bool

    @cached_property
    def digest(self) -> str:
        parts = [
            [(p.label, [self.bags.digests[s] for s in p.slide_ids]) for p in part] for part in (self.train, self.val)
        ]
        return digest_of([parts, self.classes, self.with_positions])

    def build(self, variant: Variant) -> Classifier:
        model = Classifier(variant.architecture, self.bags.width, len(self.classes), variant.network)
        if variant.training.standardise:
            model.mean[:], model.scale[:] = self._mean_and_scale
        return model

    def batches(self, variant: Variant) -> int:
        return batch_count(len(self.train), variant.training.batch_size)

    def steps(self, model: nn.Module, variant: Variant, rng: np.random.Generator) -> Iterator[Iterator[Tensor]]:
        labels = self._labels(self.train)
        weights = class_weights(labels, len(self.classes)).tolist()

        def losses(batch: np.ndarray) -> Iterator[Tensor]:
            waiting = labels[batch].tolist()
            for bags in _packs(_sampled(self._input(self.train[i]), variant.training.max_tiles, rng) for i in batch):
                taken, waiting = waiting[: len(bags.lengths)], waiting[len(bags.lengths) :]
                yield cast(Classifier, model).loss(bags, Criterion(taken, weights, len(batch)))

        return map(losses, np.array_split(rng.permutation(len(labels)), self.batches(variant)))

    def settle(self, model: Classifier) -> None:
        """What is fitted on validation patients once training is over: the threshold at which a tile votes."""
        if isinstance(model.net, TileVote):
            scores = [model.tile_probabilities(self._input(patient))[:, 1].numpy() for patient in self.val]
            positive = np.repeat(self._labels(self.val) == 1, [len(each) for each in scores])
            model.net.threshold.fill_(
                youden_threshold(positive, np.concatenate(scores)) if len(self.classes) == 2 else 0
            )

    def validate(self, model: nn.Module) -> dict[str, float]:
        parts = [cast(Classifier, model).probabilities(bags) for bags in _packs(map(self._input, self.val))]
        return validation_scores(self._labels(self.val), torch.cat(parts).numpy())

    def _input(self, patient: Patient) -> Packed:
        return patient_input(self.bags.of(patient), with_positions=self.with_positions)

    def _labels(self, patients: Sequence[Patient]) -> np.ndarray:
        return np.array([self.classes.index(patient.label) for patient in patients])

    @cached_property
    def _mean_and_scale(self) -> tuple[Tensor, Tensor]:
        """Over the training patients' tiles, with every patient counting equally."""
        moments = [torch.var_mean(self._input(patient).features, dim=0, correction=0) for patient in self.train]
        variances, means = (torch.stack(values).double() for values in zip(*moments, strict=True))
        return means.mean(dim=0), safe_scale((variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt())


def safe_scale(deviation: Tensor) -> Tensor:
    """A feature that is almost always zero would otherwise explode when it fires on a new slide."""
    return deviation.clamp(min=max(0.1 * float(deviation.mean()), 1e-12))


def _sampled(bag: Packed, most: int | None, rng: np.random.Generator) -> Packed:
    if most is None or len(bag.features) <= most:
        return bag
    kept = torch.from_numpy(np.sort(rng.choice(len(bag.features), most, replace=False)))
    return Packed(bag.features[kept], None if bag.positions is None else bag.positions[kept], [most])


def _packs(bags: Iterable[Packed]) -> Iterator[Packed]:
    """Small bags share a pass through the network; a large one has its own."""
    waiting: list[Packed] = []
    tiles = 0
    for bag in bags:
        if waiting and tiles + len(bag.features) > _TILES_AT_ONCE:
            yield pack(waiting)
            waiting, tiles = [], 0
        waiting.append(bag)
        tiles += len(bag.features)
    yield pack(waiting)
