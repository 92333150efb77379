"""Saving a slide's labelled tiles as files, which training then reads in any order."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from histoflow.cohorts.tile_folders import LabelledTile
from histoflow.slides.finding import slide_id_of
from histoflow.slides.slide import Slide
from histoflow.slides.tiling import Tiling, is_background, read_tile


def tile_name(slide_id: str, corner: np.ndarray) -> str:
    return f"{slide_id}_{corner[0]}_{corner[1]}"


def cut_tiles(
    slide: Slide,
    tiling: Tiling,
    labels: Sequence[str | None],
    tile_px: int,
    folder: Path,
    *,
    group: str,
    split: str | None,
    drop_background: bool = False,
) -> Iterator[LabelledTile]:
    """A tile with no label is passed over."""
    slide_id = slide_id_of(slide.path)
    for corner, label in zip(tiling.coords, labels, strict=True):
        if not label:
            continue
        tile = read_tile(slide, tiling, corner)
        if not (drop_background and is_background(tile)):
            image, pixels = io.BytesIO(), Image.fromarray(tile)
            pixels.resize((tile_px, tile_px), Image.Resampling.BILINEAR).save(image, "JPEG", quality=98, subsampling=0)
            digest = hashlib.sha256(image.getvalue()).hexdigest()[:16]
            (path := folder / f"{digest}.jpg").write_bytes(image.getvalue())
            yield LabelledTile(path, tile_name(slide_id, corner), label, group, slide_id, split, digest)
