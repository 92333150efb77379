"""Taking a batch of slides through an extractor into feature folders."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from histoflow.errors import HistoflowError, PartialFailureError, batch_failure, one_line
from histoflow.features.folder import FeatureFolder, identify_slide
from histoflow.features.pipeline import Extractor
from histoflow.features.sources import Source
from histoflow.files import remove_abandoned_writes
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.slides.finding import slide_id_of
from histoflow.slides.slide import Slide
from histoflow.workflows.options import Result


def extract_all(
    slides: Mapping[str, Path], mpps: Mapping[str, float], sources: Sequence[Source], extractor: Extractor, out: Path
) -> Result:
    names = [source.recipe.backbone for source in sources]
    if len(set(names)) < len(names) or len({source.recipe.key for source in sources}) < len(names):
        raise HistoflowError(f"the same backbone is named twice among {', '.join(names)}")
    folders = [
        _prepared(out / name if len(names) > 1 else out, source) for name, source in zip(names, sources, strict=True)
    ]
    started = time.perf_counter()
    rows: list[Result] = []
    for number, (slide_id, path) in enumerate(slides.items(), 1):
        label = f"[{number}/{len(slides)}] {slide_id}"
        try:
            outcome = _extract_one(path, mpps.get(slide_id), folders, extractor, label)
        except HistoflowError as error:
            outcome = {"status": "failed", "cause": str(error)}
        rows.append({"slide_id": slide_id, "status": None, "tiles": None, "cause": None, "path": str(path)} | outcome)
        if len(slides) > 1 or outcome["status"] != "failed":
            say(f"{label}: {outcome['status']}, {outcome.get('cause') or str(outcome['tiles']) + ' tiles'}")
    write_csv(out / "manifest.csv", rows)
    counts = Counter(row["status"] for row in rows)
    failures = {row["slide_id"]: row["cause"] for row in rows if row["status"] == "failed"}
    result = {
        "features": [str(folder.root) for folder in folders],
        "extracted": counts["extracted"],
        "reused": counts["reused"],
        "failed": failures,
        "tiles": sum(row["tiles"] or 0 for row in rows),
        "seconds": round(time.perf_counter() - started, 2),
        "manifest": str(out / "manifest.csv"),
    }
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(slides), "slides"), result)
    return result


def _prepared(root: Path, source: Source) -> FeatureFolder:
    source.save(root)
    remove_abandoned_writes(root)
    return FeatureFolder(root, source.recipe, source.full_precision)


def _extract_one(
    path: Path, mpp: float | None, folders: list[FeatureFolder], extractor: Extractor, label: str
) -> Result:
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
