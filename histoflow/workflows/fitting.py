"""Fitting a model to one split, with its search, inside an MLflow run."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from histoflow.cohorts.bagset import BagSet
from histoflow.cohorts.cohort import Patient, slides_of
from histoflow.cohorts.question import Question
from histoflow.cohorts.splits import Split
from histoflow.errors import HistoflowError
from histoflow.features.folder import recipe_file
from histoflow.inference.config import Input, Member, ModelConfig
from histoflow.inference.ensemble import combine, unused_name
from histoflow.inference.model import Fitted, Model
from histoflow.nets.predictor import Predictor, network_class
from histoflow.progress import say
from histoflow.spread.workers import Workers
from histoflow.stats.calibration import Calibration, RiskCut, Scaling, conformal_quantile
from histoflow.tracking.runs import Run
from histoflow.tracking.seen import Seen
from histoflow.training.bag_task import BagTask
from histoflow.training.committee import described, fold_tasks, joined
from histoflow.training.fitter import Fitter
from histoflow.training.settling import set_vote_thresholds, settle
from histoflow.training.variants import Variant
from histoflow.workflows.tuning import best_values, watched_fit


@dataclass(frozen=True)
class Problem:
    """All that `train` and `crossval` share: the data, the model and how hard to search."""

    question: Question
    bags: dict[str, BagSet]
    """By input name."""
    variant: Variant
    trials: int
    seed: int
    device: torch.device
    workers: Workers

    @property
    def identity(self) -> list[Any]:
        return [
            [each.model_dump() for each in (*self.question.targets, *self.question.covariates)],
            list(self.bags),
            self.variant.model_dump(),
            self.trials,
            self.seed,
        ]

    def fit(self, split: Split, run: Run, label: str) -> Model:
        """A model for each folder of bags, and their ensemble if there are several."""
        several = len(self.bags) > 1

        def fit_member(name: str) -> Model:
            with run.child(name) if several else nullcontext(run) as member_run:
                return self._fit_member(name, split, member_run, f"{label} {name}" if several else label)

        members = self.workers.each(fit_member, self.bags)
        return combine(members, lambda first, second: first[1].name == second[1].name)

    def seen(self, patients: Sequence[Patient]) -> Seen:
        digests = {name: {s: bags.digests[s] for s in slides_of(patients)} for name, bags in self.bags.items()}
        owners = list(dict.fromkeys(patient.owner for patient in patients))
        unnamed = {target.name: target.unnamed for target in self.question.targets if target.unnamed}
        return Seen(patients=owners, bag_digests=digests, unnamed_labels=unnamed)

    def _fit_member(self, name: str, split: Split, run: Run, label: str) -> Model:
        bags = self.bags[name]
        with_positions = not bags.file_without_coords and network_class(self.variant.architecture).uses_positions
        task = BagTask(bags, split.train, split.val, self.question, with_positions)
        fitter = Fitter(task, self.variant, self.seed, self.device, run.scratch, self.workers)
        values, tasks = (
            best_values(fitter, self.trials, run, label),
            fold_tasks(task, self.variant.training.inner_folds, self.seed),
        )

        def fit_fold(number: int) -> Predictor:
            own = replace(fitter, task=tasks[number], seed=(self.seed + number) % 2**32)
            title = f"{label} member {number + 1}" if len(tasks) > 1 else label + " best trial" * bool(self.trials)
            predictor = cast(Predictor, watched_fit(own, values, run, title, number).model)
            set_vote_thresholds(tasks[number], predictor)
            return predictor

        variant = self.variant.with_values(values)
        task, predictor, outputs = joined(tasks, self.workers.each(fit_fold, range(len(tasks))))
        calibrations, novelty = settle(task, predictor, outputs, variant.training.coverage)
        for target, own in zip(self.question.targets, calibrations, strict=True):
            say_if_too_few(f"{label}, {target.name}", own)
        member = Member(
            input=name,
            **described(variant, len(tasks)),
            with_positions=with_positions,
            covariates=task.covariates,
            calibrations=calibrations,
        )
        own_input = Input(
            name=name, width=bags.width, recipe=bags.recipe, encoder=bags.encoder, full_precision=bags.full_precision
        )
        config = ModelConfig(targets=list(self.question.targets), inputs=[own_input], members=[member])
        return Model(config, [Fitted(predictor, novelty)], {})


def say_if_too_few(label: str, calibration: Scaling) -> None:
    if (
        not isinstance(calibration, RiskCut)
        and conformal_quantile(np.zeros(calibration.cases), calibration.coverage) is None
    ):
        result = (
            "every prediction set holds all classes" if isinstance(calibration, Calibration) else "there is no interval"
        )
        say(f"{label}: {calibration.cases} validation cases are too few for conformal prediction, so {result}")


def named_inputs(bags: Mapping[Path, BagSet]) -> dict[str, BagSet]:
    """Each folder under its backbone's name, or its own where the bags have no recipe."""
    named: dict[str, BagSet] = {}
    for folder, each in bags.items():
        if each.recipe and any(other.recipe and other.recipe.key == each.recipe.key for other in named.values()):
            raise HistoflowError(f"{folder}: another --features folder has the same recipe, {each.recipe}")
        name = each.recipe.backbone if each.recipe else re.sub(r"[^\w.-]+", "_", folder.resolve().name)
        named[unused_name(name, named)] = each
    return named


def recipe_files(bags: Mapping[str, BagSet], scratch: Path) -> dict[str, Path]:
    """The networks that let the model take raw slides: from beside the bags, or else from where they came."""
    files = {}
    for each in bags.values():
        for digest in each.recipe.digests if each.recipe else ():
            files[digest] = recipe_file(each.first_file.resolve().parent, digest)
        if each.recipe and not files[each.recipe.weights].exists():
            from histoflow.features.backbones import pretrained_backbone

            with suppress(HistoflowError):
                if (backbone := pretrained_backbone(each.recipe.backbone)).digest == each.recipe.weights:
                    files[backbone.digest] = recipe_file(scratch, backbone.digest)
                    backbone.save(files[backbone.digest])
    if missing := [file for file in files.values() if not file.exists()]:
        say(f"{missing[0]} is missing, so the model will take bags but not raw slides")
        return {}
    return files
