"""Opening every slide and bag, without running a network on any."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from histoflow.errors import HistoflowError, listed
from histoflow.features.arrays import stated_size, stated_text
from histoflow.features.bags import made_by, read_bag
from histoflow.features.workers import single_threaded_workers
from histoflow.progress import progress_bar
from histoflow.slides.finding import SLIDE_SUFFIXES, search_files, slide_id_of, with_one_id
from histoflow.slides.quality import GOOD, slide_quality
from histoflow.slides.slide import Slide, scale_for
from histoflow.slides.thumbnail import thumbnail
from histoflow.slides.tiling import plan_tiles
from histoflow.workflows.checks.problems import Problems

MOST_THUMBNAILS = 200
"""Of flagged slides, and as many of the others."""
_THUMBNAIL_PX = 400


class Plan(NamedTuple):
    """The extraction that is to follow."""

    backbone: str
    weights: list[str]
    tile_px: int
    mpp: float
    slide_mpp: float | None
    device: str


class Seen(NamedTuple):
    """A slide or a bag that can be used."""

    path: Path
    tiles: int
    mpp: float | None
    quality: str
    digest: str
    """Of the pixels or features, so that a copy matches whatever its name and tags."""
    width: int = 0
    picture: bytes | None = None


def list_slides(paths: Sequence[Path], problems: Problems) -> dict[str, Path]:
    files, pictures = search_files(paths, SLIDE_SUFFIXES)
    problems.add("warning", "pictures not taken for slides", (f"{file}: {why}" for file, why in pictures.items()))
    alike = with_one_id(files)
    problems.add("error", "slides with one ID", (listed(same) for same in alike if len(same) > 1))
    return {slide_id_of(same[0]): same[0] for same in alike}


def open_slides(
    slides: Mapping[str, Path], mpps: Mapping[str, float], plan: Plan, problems: Problems
) -> dict[str, Seen]:
    def look(name: str) -> Seen | str:
        try:
            with Slide(slides[name], scale_for(slides[name], mpps.get(name), plan.slide_mpp)) as slide:
                tiling = plan_tiles(slide, tile_px=plan.tile_px, mpp=plan.mpp)
                quality = slide_quality(slide, tiling).quality
        except HistoflowError as error:
            return str(error)
        digest = hashlib.sha256(np.asarray(tiling.overview).tobytes()).hexdigest()
        return Seen(slide.path, len(tiling.coords), slide.mpp, quality, digest, 0, thumbnail(tiling, _THUMBNAIL_PX))

    found, shown = {}, Counter[bool]()
    with single_threaded_workers(torch.get_num_threads()) as pool, progress_bar("Opening slides") as report:
        for done, (name, seen) in enumerate(zip(slides, pool.map(look, slides), strict=True), 1):
            report(done, len(slides))
            if isinstance(seen, str):
                problems.add("error", "slides that cannot be used", [seen])
                continue
            shown[seen.quality == GOOD] += 1
            found[name] = seen if shown[seen.quality == GOOD] <= MOST_THUMBNAILS else seen._replace(picture=None)
    return found


def open_bags(folder: Path, files: Mapping[str, Path], problems: Problems) -> dict[str, Seen]:
    found, kinds = {}, defaultdict(list)
    with progress_bar("Reading bags") as report:
        for done, (name, file) in enumerate(files.items(), 1):
            with problems.noting("bags that cannot be used"):
                bag = read_bag(file)
                (tiles, width), quality = bag.features.shape, stated_text(bag.origin, "quality") or GOOD
                found[name] = Seen(file, tiles, stated_size(bag.origin, "slide_mpp"), quality, bag.digest, width)
                kinds[bag.recipe and bag.recipe.key, bag.encoder, width].append((name, bag.recipe, bag.encoder))
            report(done, len(files))
    if len(kinds) > 1:
        lines = (
            f"{len(own)} with {key[2]} features from {made_by(*own[0][1:])}, such as {own[0][0]}"
            for key, own in kinds.items()
        )
        problems.add("error", f"kinds of bag mixed in {folder}", lines)
    return found


def scale_groups(files: Mapping[str, Seen]) -> dict[str, str]:
    """By slide. Scanners of one magnification differ by a few percent, which is not a mixture."""
    names, first = {}, 0.0
    for mpp in sorted({seen.mpp for seen in files.values() if seen.mpp}):
        first = first if mpp <= 1.2 * first else mpp
        names[mpp] = f"{first:.2f} mpp"
    return {name: names[seen.mpp] for name, seen in files.items() if seen.mpp}


def note_differences(files: Mapping[str, Seen], patients: Mapping[str, str], problems: Problems) -> None:
    """`patients` is by slide."""
    flagged = (f"{name}: {seen.quality}" for name, seen in files.items() if seen.quality != GOOD)
    problems.add("warning", "blurred or badly stained", flagged)
    if len(scales := Counter(scale_groups(files).values())) > 1:
        lines = (f"{count:,} at about {scale}" for scale, count in sorted(scales.items()))
        problems.add("warning", "mixed scales, which tiling evens out but a model may still learn", lines)
    copies = defaultdict(list)
    for name, seen in files.items():
        copies[seen.digest].append(name)
    for same in (same for same in copies.values() if len(same) > 1):
        if len(owners := dict.fromkeys(patients[name] for name in same if name in patients)) > 1:
            problems.add("error", "leaks: one slide under several patients", [f"{listed(same)} ({listed(owners)})"])
        else:
            problems.add("warning", "copies of one slide", [listed(same)])
