"""Taking a batch of slides through an extractor into feature folders."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from histoflow.errors import HistoflowError, PartialFailureError, batch_failure, one_line
from histoflow.features.folder import FeatureFolder, identify_slide, recipe_file
from histoflow.features.pipeline import Extractor
from histoflow.features.sources import Source, read_source
from histoflow.files import remove_abandoned_writes
from histoflow.hardware import pick_device
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.slides.finding import slide_id_of
from histoflow.slides.slide import Slide
from histoflow.spread.workers import Elsewhere, WorkerLostError, Workers
from histoflow.workflows.options import Result

Folders = tuple[FeatureFolder, ...]


class Batching(NamedTuple):
    batch_size: int | None
    workers: int | None


def extract_all(
    slides: Mapping[str, Path],
    mpps: Mapping[str, float],
    sources: Sequence[Source],
    manifest: Path,
    workers: Workers,
    device: torch.device,
    batching: Batching,
) -> Result:
    """The bags go beside the manifest."""
    out = manifest.parent
    names = [source.recipe.backbone for source in sources]
    if len(set(names)) < len(names) or len({source.recipe.key for source in sources}) < len(names):
        raise HistoflowError(f"the same backbone is named twice among {', '.join(names)}")
    # Where workers do the extracting this goes unused, but it refuses a bad input size before a slide is started.
    extractor = Extractor(sources, device, **batching._asdict())
    folders = tuple(
        _prepared(out / name if len(names) > 1 else out, source) for name, source in zip(names, sources, strict=True)
    )
    started = time.perf_counter()

    def account_for(numbered: tuple[int, str]) -> Result:
        number, slide_id = numbered
        path, mpp, label = slides[slide_id], mpps.get(slide_id), f"[{number}/{len(slides)}] {slide_id}"
        if isinstance(workers, Elsewhere):
            try:
                outcome = workers.run(_on_worker, path.absolute(), mpp, folders, label, workers.device, batching)
            except WorkerLostError as error:
                outcome = {"status": "failed", "cause": f"{path}: {error}"}
        else:
            outcome = _outcome(path, mpp, folders, extractor, label)
        if len(slides) > 1 or outcome["status"] != "failed":
            say(f"{label}: {outcome['status']}, {outcome.get('cause') or str(outcome['tiles']) + ' tiles'}")
        return {"slide_id": slide_id, "status": None, "tiles": None, "cause": None, "path": str(path)} | outcome

    rows = workers.each(account_for, enumerate(slides, 1))
    write_csv(manifest, rows)
    counts = Counter(row["status"] for row in rows)
    failures = {row["slide_id"]: row["cause"] for row in rows if row["status"] == "failed"}
    result = {
        "features": [str(folder.root) for folder in folders],
        "extracted": counts["extracted"],
        "reused": counts["reused"],
        "failed": failures,
        "tiles": sum(row["tiles"] or 0 for row in rows),
        "seconds": round(time.perf_counter() - started, 2),
        "manifest": str(manifest),
    }
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(slides), "slides"), result)
    return result


def _prepared(root: Path, source: Source) -> FeatureFolder:
    source.save(root)
    remove_abandoned_writes(root)
    return FeatureFolder(root, source.recipe, source.full_precision)


def _on_worker(path: Path, mpp: float | None, folders: Folders, label: str, device: str, batching: Batching) -> Result:
    return _outcome(path, mpp, folders, _worker_extractor(folders, device, batching), label)


@lru_cache(maxsize=1)
def _worker_extractor(folders: Folders, device: str, batching: Batching) -> Extractor:
    """From the networks that the feature folders keep, so that a worker downloads nothing."""
    if unseen := [folder.root for folder in folders if not folder.root.is_dir()]:
        raise HistoflowError(f"{unseen[0]}: a worker cannot see this folder; --out must be on a shared file system")
    sources = [
        read_source(each.recipe, {d: recipe_file(each.root, d) for d in each.recipe.digests}, each.full_precision)
        for each in folders
    ]
    return Extractor(sources, pick_device(device), **batching._asdict())


def _outcome(path: Path, mpp: float | None, folders: Folders, extractor: Extractor, label: str) -> Result:
    try:
        return _extract_one(path, mpp, folders, extractor, label)
    except HistoflowError as error:
        return {"status": "failed", "cause": str(error)}


def _extract_one(path: Path, mpp: float | None, folders: Folders, extractor: Extractor, label: str) -> Result:
    try:
        outdated = [folder for folder in folders if not folder.reuse(path, mpp)]
        identity = identify_slide(path) if outdated else {}
    except OSError as error:
        raise HistoflowError(f"{path}: cannot be read: {one_line(error)}") from error
    if not outdated:
        return {"status": "reused", "tiles": folders[0].tile_count(slide_id_of(path))}
    for folder in outdated:
        if kept := folder.set_aside(slide_id_of(path)):
            say(f"{label}: its bag was made from another slide or recipe, and is moved to {kept}")
    with Slide(path, mpp) as slide, progress_bar(label) as report:
        extracted = extractor.extract(slide, [folder.recipe for folder in outdated], report)
    for folder in outdated:
        found = extracted[folder.recipe.key]
        folder.add(slide_id_of(path), found.bag, found.kept, identity)
    return {"status": "extracted", "tiles": len(found.bag.features)}
