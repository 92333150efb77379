"""The grid of tiles on a slide, at a true physical scale."""

from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from histoflow.errors import HistoflowError
from histoflow.slides.slide import Slide
from histoflow.slides.tissue import is_brightfield, tissue_mask

LEAST_TISSUE_SHARE = 0.1
MOST_TILES = 1_000_000
# A 10x scan may stand in for 20x; enlarging further would invent the detail that the scale promises.
MOST_ENLARGEMENT = 2.1
_OVERVIEW_MPP = 16
_LARGEST_OVERVIEW_PX = 4096
_CHUNK_PX = 2048


@dataclass(frozen=True)
class Tiling:
    coords: np.ndarray
    """(n, 2): x and y of each kept tile's top-left corner at level 0, row by row."""
    side: int
    """A tile's side in level-0 pixels."""
    level: int
    overview: np.ndarray | None = None
    overview_downsample: float = 1.0

    @classmethod
    def of(cls, slide: Slide, coords: np.ndarray, side: int, tile_px: int) -> "Tiling":
        """These tiles, to be read with at least `tile_px` pixels a side where the slide has them."""
        return cls(coords.astype(np.int64), side, slide.level_for(side / tile_px))


def plan_tiles(slide: Slide, *, tile_px: int, mpp: float, tissue: str = "mask") -> Tiling:
    """The whole tiles, without overlap, that hold tissue. Each spans `tile_px * mpp` microns."""
    if slide.mpp > MOST_ENLARGEMENT * mpp:
        raise HistoflowError(
            f"{slide.path}: scanned at {slide.mpp:g} microns per pixel, too coarse for tiles at {mpp:g}"
        )
    side = max(1, round(tile_px * mpp / slide.mpp))
    if min(slide.width, slide.height) < side:
        raise HistoflowError(f"{slide.path}: {slide.width} x {slide.height} px is smaller than one tile of {side} px")
    wanted = max(min(_OVERVIEW_MPP / slide.mpp, side / 4), max(slide.width, slide.height) / _LARGEST_OVERVIEW_PX)
    overview, downsample = read_overview(slide, wanted)
    if not is_brightfield(overview):
        raise HistoflowError(f"{slide.path}: the background is dark, so this is not a brightfield slide")
    mask = tissue_mask(overview) if tissue == "mask" else np.ones(overview.shape[:2], bool)
    coords = tiles_on_mask(mask, downsample, (slide.width, slide.height), side)
    tiling = replace(Tiling.of(slide, coords, side, tile_px), overview=overview, overview_downsample=downsample)
    if tissue == "brightness" and len(coords) <= MOST_TILES:
        coords = coords[[not _is_blank(read_tile(slide, tiling, corner)) for corner in coords]]
    if not len(coords):
        raise HistoflowError(f"{slide.path}: no tissue found")
    if len(coords) > MOST_TILES:
        raise HistoflowError(f"{slide.path}: {len(coords):,} tiles is over the limit of {MOST_TILES:,}")
    return replace(tiling, coords=coords)


def _is_blank(tile: np.ndarray) -> bool:
    """The CTMIL paper's rule."""
    return bool(tile.mean() > 230 and tile.std() < 15)


def is_background(tile: np.ndarray) -> bool:
    """The G-AI-TIL paper's rule: over half of the pixels are lighter than grey 220."""
    return sum(Image.fromarray(tile).convert("L").histogram()[221:]) > tile.shape[0] * tile.shape[1] / 2


def tiles_on_mask(mask: np.ndarray, downsample: float, size: tuple[int, int], side: int) -> np.ndarray:
    columns, rows = size[0] // side, size[1] // side
    covered = 0, 0, min(columns * side / downsample, mask.shape[1]), min(rows * side / downsample, mask.shape[0])
    shares = Image.fromarray(mask.astype(np.float32)).resize((columns, rows), Image.Resampling.BOX, covered)
    return np.argwhere(np.asarray(shares) >= LEAST_TISSUE_SHARE)[:, ::-1].astype(np.int64) * side


def read_tile(slide: Slide, tiling: Tiling, corner: np.ndarray) -> np.ndarray:
    """One tile's RGB pixels, at the size that it has on the level read."""
    downsample, (width, height) = slide.downsamples[tiling.level], slide.level_sizes[tiling.level]
    side = min(round(tiling.side / downsample), width, height)
    left, top = min(round(corner[0] / downsample), width - side), min(round(corner[1] / downsample), height - side)
    return slide.read(tiling.level, left, top, side, side)


def read_overview(slide: Slide, downsample: float) -> tuple[np.ndarray, float]:
    """The whole slide, small, and its exact downsample. Read in chunks, since a slide may have no pyramid."""
    level = slide.level_for(downsample)
    factor = max(1, round(downsample / slide.downsamples[level]))
    width, height = slide.level_sizes[level]
    chunk = factor * max(1, _CHUNK_PX // factor)
    overview = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    for top in range(0, height, chunk):
        for left in range(0, width, chunk):
            pixels = slide.read(level, left, top, min(chunk, width - left), min(chunk, height - top))
            overview.paste(Image.fromarray(pixels).reduce(factor), (left // factor, top // factor))
    return np.asarray(overview), factor * slide.downsamples[level]
