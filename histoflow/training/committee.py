"""A network for each inner fold, and the one model that they make.

Every patient outside the test set then trains most members and validates one, so calibration has them all.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from histoflow.cohorts.splits import inner_splits
from histoflow.nets.committee import Committee
from histoflow.nets.predictor import Predictor
from histoflow.training.bag_task import BagTask
from histoflow.training.variants import Variant


def fold_tasks(task: BagTask, count: int, seed: int) -> list[BagTask]:
    """They share one scaling of features, covariates and labels, so that their outputs can be averaged."""
    patients = [*task.train, *task.val]
    splits = inner_splits(patients, count, seed) if count > 1 else []
    whole = replace(task, train=patients, val=[patient for split in splits for patient in split.val])
    return [replace(task, train=split.train, val=split.val, whole=whole) for split in splits] or [task]


def joined(tasks: Sequence[BagTask], members: Sequence[Predictor]) -> tuple[BagTask, Predictor, list[np.ndarray]]:
    """The task of all patients, the model, and for each target the outputs of the member that did not train on each."""
    outputs = [task.outputs(member, task.val) for task, member in zip(tasks, members, strict=True)]
    model = members[0]
    if len(members) > 1:
        model = copy.deepcopy(model)
        model.net = Committee([member.net for member in members])
        if head := model.covariate_head:
            states = [member.covariate_head.state_dict() for member in members if member.covariate_head]
            head.load_state_dict({key: torch.stack([own[key] for own in states]).mean(dim=0) for key in states[0]})
    return tasks[0].whole or tasks[0], model.eval(), [np.concatenate(own) for own in zip(*outputs, strict=True)]


def described(variant: Variant, size: int) -> dict[str, Any]:
    """The architecture and its settings, as a stored model has them."""
    if size == 1:
        return {"architecture": variant.architecture, "network": variant.network}
    return {"architecture": "committee", "network": {"of": variant.architecture, "size": size, "each": variant.network}}
