"""Saving a slide's labelled tiles as files, which training then reads in any order."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from histoflow.cohorts.tile_folders import LabelledTile
from histoflow.slides.finding import slide_id_of
from histoflow.slides.slide import Slide
from histoflow.slides.tiling import Tiling, read_tile


def cut_tiles(
    slide: Slide,
    tiling: Tiling,
    labels: Sequence[str | None],
    tile_px: int,
    folder: Path,
    *,
    group: str,
    split: str | None,
) -> Iterator[LabelledTile]:
    """A tile with no label is passed over."""
    slide_id = slide_id_of(slide.path)
    for corner, label in zip(tiling.coords, labels, strict=True):
        if label:
            image, pixels = io.BytesIO(), Image.fromarray(read_tile(slide, tiling, corner))
            pixels.resize((tile_px, tile_px), Image.Resampling.BILINEAR).save(image, "JPEG", quality=98, subsampling=0)
            digest = hashlib.sha256(image.getvalue()).hexdigest()[:16]
            (path := folder / f"{digest}.jpg").write_bytes(image.getvalue())
            yield LabelledTile(path, f"{slide_id}_{corner[0]}_{corner[1]}", label, group, slide_id, split, digest)
