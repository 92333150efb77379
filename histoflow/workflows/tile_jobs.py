"""Training tile classifiers as an MLflow job, and choosing among them."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from histoflow.cohorts.targets import Target
from histoflow.cohorts.tile_folders import LabelledTile, TileSet
from histoflow.cohorts.tile_splits import split_tiles, with_classes
from histoflow.errors import HistoflowError, listed
from histoflow.features.backbones import Backbone, pretrained_backbone
from histoflow.features.folder import recipe_file
from histoflow.features.images import Tile, image_side
from histoflow.features.loose import LooseTiles
from histoflow.features.pipeline import Extractor
from histoflow.features.recipe import Recipe
from histoflow.features.sources import Source, look_of
from histoflow.files import digest_of
from histoflow.inference.config import Input, Member, ModelConfig
from histoflow.inference.model import Fitted, Model
from histoflow.inference.scoring import CohortPredictions
from histoflow.inference.tiles import classify_tiles
from histoflow.nets.base import Packed
from histoflow.nets.predictor import Predictor
from histoflow.progress import say
from histoflow.reports.files import flat_metrics
from histoflow.stats.calibration import fit_calibration
from histoflow.stats.metrics import youden_threshold
from histoflow.stats.novelty import MOST_CASES, Novelty, fit_novelty
from histoflow.tracking.runs import Run, job_run
from histoflow.tracking.store import open_store
from histoflow.training.loop import merit
from histoflow.training.search import Fitter
from histoflow.training.task import validation_scores
from histoflow.training.tile_tasks import HEAD, FinetunedTask, FrozenTask, TileData
from histoflow.training.variants import Variant, load_variant
from histoflow.workflows.fitting import say_if_too_few, tune
from histoflow.workflows.inputs import report_exclusions
from histoflow.workflows.options import Result
from histoflow.workflows.recipes import weight_files
from histoflow.workflows.results import Findings, describe_task, publish_findings, publish_model

TARGET = "label"
Parts = Mapping[str, Sequence[LabelledTile]]


class Candidate(NamedTuple):
    name: str
    backbone: Backbone
    variant: Variant


@dataclass(frozen=True)
class TileJob:
    candidates: list[Candidate]
    mpp: float | None
    stain: Literal["none", "macenko"]
    input_px: int | None
    trials: int
    seed: int
    device: torch.device

    def recipe(self, backbone: Backbone, tile_px: int) -> Recipe:
        return Recipe(**look_of(backbone, self.input_px, self.stain).model_dump(), mpp=self.mpp, tile_px=tile_px)


class _Outcome(NamedTuple):
    name: str
    model: Model
    validation: dict[str, float]
    findings: Findings


def backbone_of(model: str) -> str:
    return re.sub(r"-(finetuned|frozen)$", "", model, flags=re.IGNORECASE)


def read_candidates(models: Sequence[str], weights: Sequence[str], settings: Sequence[str]) -> list[Candidate]:
    """All weights are loaded first, so that a gated model is refused before hours go into the others."""
    kinds = {name: "finetuned" if name.lower().endswith("-finetuned") else "frozen" for name in models}
    names = {name: backbone_of(name) for name in models}
    variants = {}
    for kind in dict.fromkeys(kinds.values()):
        # A setting that only frozen heads have is no fault beside a fine-tuned model.
        own = [
            text
            for text in settings
            if kind == "frozen" or "frozen" not in kinds.values() or "augmented_copies" not in text
        ]
        variants[kind] = load_variant(kind, own, "tiles")
    files = weight_files(list(dict.fromkeys(names.values())), weights)
    backbones = {name: pretrained_backbone(name, file) for name, file in files.items()}
    return [Candidate(f"{backbones[names[m]].name}-{kinds[m]}", backbones[names[m]], variants[kinds[m]]) for m in kinds]


def run_tile_training(
    job: TileJob, found: TileSet, positive: Sequence[str], *, name: str | None, out: Path | None
) -> Result:
    tiles, classes = with_classes(found, positive)
    parts, tile_px = split_tiles(tiles, job.seed, found.root), _tile_side(tiles, job.mpp)
    if found.grouped_by == "tile":
        say("Nothing tells which slide a tile is from; if slides gave several, list them in groups.csv (path, group)")
    digest = digest_of([(tile.digest, tile.label, part) for part in parts for tile in parts[part]])
    identity = [
        digest,
        classes,
        job.trials,
        job.seed,
        [(job.recipe(c.backbone, tile_px).key, c.variant.model_dump()) for c in job.candidates],
    ]
    result: Result = describe_task([Target(name=TARGET, classes=classes)]) | {
        "excluded": report_exclusions(found.excluded),
        "grouped_by": found.grouped_by,
    }
    result["tiles"] = {part: len(own) for part, own in parts.items()}
    result["groups"] = {part: len({tile.group for tile in own}) for part, own in parts.items()}
    with open_store() as store, job_run(store, f"train-tiles {name or found.root.name}", identity) as run:
        run.log_params(
            "job",
            {
                "command": "train-tiles",
                "models": [c.name for c in job.candidates],
                "trials": job.trials,
                "seed": job.seed,
            },
        )
        run.log_params(
            "data",
            describe_task([Target(name=TARGET, classes=classes)])
            | {"digest": digest, "grouped_by": found.grouped_by}
            | result["tiles"],
        )
        outcomes = []
        for candidate in job.candidates:
            with run.child(candidate.name) if len(job.candidates) > 1 else nullcontext(run) as own_run:
                outcomes.append(_train(job, candidate, parts, classes, tile_px, own_run))
                if own_run is not run:
                    own_run.log_metrics(flat_metrics(outcomes[-1].findings.scores))
        best = max(outcomes, key=lambda outcome: merit(outcome.validation, "auroc"))
        result |= {"chosen": best.name, "threshold": best.model.config.threshold(0) if len(classes) == 2 else None}
        rows = [
            {"model": o.name, "chosen": o is best, **o.validation, **flat_metrics(o.findings.scores)} for o in outcomes
        ]
        result["candidates"] = rows
        split = [
            {"path": t.name, TARGET: t.label, "group": t.group, "split": part} for part in parts for t in parts[part]
        ]
        findings = replace(best.findings, tables={"candidates.csv": rows, "split.csv": split})
        result |= publish_findings(run, findings, out)
        return result | publish_model(run, best.model, name, findings, run.log_dataset(found.root, digest, "training"))


def _train(job: TileJob, candidate: Candidate, parts: Parts, classes: list[str], tile_px: int, run: Run) -> _Outcome:
    backbone, recipe = candidate.backbone, job.recipe(candidate.backbone, tile_px)
    tiles = {part: [Tile(tile.path, str(tile.path), tile.slide) for tile in own] for part, own in parts.items()}
    labels = {part: np.array([classes.index(tile.label) for tile in own]) for part, own in parts.items()}
    train, val = (LooseTiles(tiles[part], recipe, backbone.blueprint.crop) for part in ("train", "val"))
    digest = digest_of(
        [recipe.key, classes, [[(t.digest, t.label, t.slide) for t in parts[part]] for part in ("train", "val")]]
    )
    data = TileData(digest, len(classes), train, labels["train"], val, labels["val"])
    task: FrozenTask | FinetunedTask = FinetunedTask(data, backbone)
    if candidate.variant.architecture == "frozen":
        task = FrozenTask(
            data, backbone, Extractor([Source(recipe, {backbone.digest: backbone})], job.device), run.scratch
        )
    fit = tune(Fitter(task, candidate.variant, job.seed, job.device, run.scratch), job.trials, run, candidate.name)

    backbone, head = task.fitted(fit.model)
    backbone.save(file := recipe_file(run.scratch, backbone.digest))
    own_recipe = job.recipe(backbone, tile_px)
    extractor = Extractor([Source(own_recipe, {backbone.digest: backbone})], job.device)
    on_val = LooseTiles(tiles["val"], own_recipe, backbone.blueprint.crop).features(extractor)
    logs = head.tile_outputs(Packed(torch.from_numpy(on_val), None, [len(on_val)]))[0].numpy()
    calibration = fit_calibration(labels["train"], labels["val"], logs, fit.variant.training.coverage)
    say_if_too_few(candidate.name, calibration)
    if len(classes) == 2:
        threshold = youden_threshold(labels["val"] == 1, calibration.probabilities(logs)[:, 1])
        calibration = calibration.model_copy(update={"threshold": threshold})
    # A fine-tuned backbone has learnt its training tiles, so they would make every new tile look far away.
    known = {"val": on_val} | ({"train": task.training_features()} if isinstance(task, FrozenTask) else {})
    novelty = _novelty(head, known, labels, parts)
    member = Member(
        input=backbone.name, architecture=HEAD[0], network=HEAD[1], with_positions=False, calibrations=[calibration]
    )
    config = ModelConfig(
        targets=[Target(name=TARGET, classes=classes)],
        unit="tile",
        inputs=[Input(name=backbone.name, width=len(head.mean), recipe=own_recipe)],
        members=[member],
    )
    model, test = Model(config, [Fitted(head, novelty)], {backbone.digest: file}), parts["test"]
    answers, details = classify_tiles(model, tiles["test"]), {"tile": [tile.name for tile in test]}
    found = CohortPredictions.of(config, [t.group for t in test], answers, [[t.label for t in test]], {**details})
    findings = Findings(replace(found, id_column="group"), found.scores())
    return _Outcome(candidate.name, model, validation_scores(labels["val"], np.exp(logs)), findings)


def _novelty(
    head: Predictor, features: Mapping[str, np.ndarray], labels: Mapping[str, np.ndarray], parts: Parts
) -> Novelty:
    steps = {part: -(-len(own) // MOST_CASES) for part, own in features.items()}
    return fit_novelty(
        head.standardised(np.concatenate([features[part][::step] for part, step in steps.items()])),
        np.concatenate([labels[part][::step] for part, step in steps.items()]),
        [tile.group for part, step in steps.items() for tile in parts[part][::step]],
    )


def _tile_side(tiles: Sequence[LabelledTile], mpp: float | None) -> int:
    """Also finds a file that is not an image before any training."""
    sides = [image_side(tile.path) for tile in tiles]
    if mpp and max(sides) > 1.1 * min(sides):
        raise HistoflowError(f"--mpp needs tiles of one size, but they are {listed(sorted(set(sides)))} px")
    return int(np.median(sides))
