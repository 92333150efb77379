"""Fitting a model to one split, with its search, inside an MLflow run."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from histoflow.cohorts.bagset import BagSet
from histoflow.cohorts.cohort import Patient, slides_of
from histoflow.cohorts.splits import Split
from histoflow.errors import HistoflowError
from histoflow.features.folder import recipe_file
from histoflow.inference.config import Input, Member, ModelConfig
from histoflow.inference.ensemble import combine, unused_name
from histoflow.inference.model import Model
from histoflow.inference.predictions import Predictions
from histoflow.nets.classifier import Classifier, network_class
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.stats.bootstrap import Estimate
from histoflow.tracking.runs import Run
from histoflow.tracking.seen import Seen
from histoflow.training.bag_task import BagTask
from histoflow.training.loop import Fit, OnEpoch, Scores, best_epoch
from histoflow.training.search import Fitter, search
from histoflow.training.variants import Variant


@dataclass(frozen=True)
class Problem:
    """All that `train` and `crossval` share: the data, the model and how hard to search."""

    target: str
    classes: list[str]
    bags: dict[str, BagSet]
    """By input name."""
    variant: Variant
    trials: int
    seed: int
    device: torch.device

    @property
    def identity(self) -> list[Any]:
        return [self.target, self.classes, list(self.bags), self.variant.model_dump(), self.trials, self.seed]

    def fit(self, split: Split, run: Run, label: str) -> Model:
        """A model for each folder of bags, and their ensemble if there are several."""
        members = []
        for name in self.bags:
            several = len(self.bags) > 1
            with run.child(name) if several else nullcontext(run) as member_run:
                members.append(self._fit_member(name, split, member_run, f"{label} {name}" if several else label))
        return combine(members, lambda first, second: first[1].name == second[1].name)

    def seen(self, patients: Sequence[Patient]) -> Seen:
        digests = {name: {s: bags.digests[s] for s in slides_of(patients)} for name, bags in self.bags.items()}
        return Seen(patients=[patient.id for patient in patients], bag_digests=digests)

    def _fit_member(self, name: str, split: Split, run: Run, label: str) -> Model:
        bags = self.bags[name]
        with_positions = not bags.file_without_coords and network_class(self.variant.architecture).uses_positions
        task = BagTask(bags, split.train, split.val, self.classes, with_positions)
        fit = tune(Fitter(task, self.variant, self.seed, self.device, run.scratch), self.trials, run, label)
        task.settle(cast(Classifier, fit.model))
        config = ModelConfig(
            target=self.target,
            classes=self.classes,
            inputs=[Input(name=name, width=bags.width, recipe=bags.recipe, full_precision=bags.full_precision)],
            members=[
                Member(
                    input=name,
                    architecture=fit.variant.architecture,
                    network=fit.variant.network,
                    with_positions=with_positions,
                )
            ],
        )
        return Model(config, [cast(Classifier, fit.model)], {})


def tune(fitter: Fitter, trials: int, run: Run, label: str) -> Fit:
    """The best fit of a search, each trial a child run; or, with no trials, the variant's own settings."""

    @contextmanager
    def watch_trial(number: int, values: dict[str, Any]) -> Iterator[OnEpoch]:
        with (
            run.child(f"trial {number}") as child,
            _watch(child, fitter, values, f"{label} trial {number}") as on_epoch,
        ):
            yield on_epoch

    values: dict[str, Any] = {}
    if trials:
        values, rows = search(fitter, trials, run.store.search_uri, watch_trial)
        with tempfile.TemporaryDirectory() as folder:
            write_csv(Path(folder) / "trials.csv", rows)
            run.log_folder(Path(folder))
    with _watch(run, fitter, values, f"{label} best trial" if trials else label) as on_epoch:
        return fitter.fit(values, on_epoch)


@contextmanager
def _watch(run: Run, fitter: Fitter, values: dict[str, Any], label: str) -> Iterator[OnEpoch]:
    settings = fitter.variant.with_values(values)
    run.log_params("model", {"architecture": settings.architecture} | settings.values())
    curve: list[Scores] = []
    with progress_bar(f"{label}, epoch") as report:

        def on_epoch(epoch: int, scores: Scores) -> None:
            curve.append(scores)
            run.log_epoch(epoch, scores)
            report(epoch + 1, settings.training.max_epochs)

        try:
            yield on_epoch
        finally:
            if curve:
                best = best_epoch(curve, settings.training.stop_on)
                run.log_metrics({"best_epoch": best, "best_val_auroc": curve[best]["val_auroc"]}, step=len(curve) - 1)
                say(f"{label}: {len(curve)} epochs, best validation AUROC {curve[best]['val_auroc']:.3f}")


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


def probabilities_for(model: Model, bags: Mapping[str, BagSet], patients: Sequence[Patient]) -> list[np.ndarray]:
    found = []
    with progress_bar("Predicting") as report:
        for patient in patients:
            found.append(model.probabilities({name: each.of(patient) for name, each in bags.items()}))
            report(len(found), len(patients))
    return found


def patch_scores(model: Model, bags: Mapping[str, BagSet], patients: Sequence[Patient]) -> dict[str, Estimate]:
    """For a tile classifier on inherited labels: how well single tiles tell their patient's label."""
    if len(model.config.inputs) > 1 or any(member.architecture != "tile_vote" for member in model.config.members):
        return {}
    tiles = [model.tile_probabilities({name: each.of(patient) for name, each in bags.items()}) for patient in patients]
    owners = [patient for patient, own in zip(patients, tiles, strict=True) for _ in own]
    scores = Predictions.of(
        model.config, [p.id for p in owners], np.concatenate(tiles), [p.label for p in owners]
    ).scores()
    return {f"patch_{name}": scores[name] for name in ("auroc", "auprc")}
