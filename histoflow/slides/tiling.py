"""The grid of tiles on a slide, at a true physical scale."""

from dataclasses import dataclass, replace

import numpy as np
import shapely
from PIL import Image
from shapely.geometry.base import BaseGeometry

from histoflow.errors import HistoflowError
from histoflow.slides.ink import DETAIL_MPP, has_detail
from histoflow.slides.morphology import shrunk
from histoflow.slides.slide import Slide
from histoflow.slides.tissue import Masks, find_tissue, is_brightfield

LEAST_TISSUE_SHARE = 0.1
MOST_TILES = 1_000_000
MOST_PLACES = 20 * MOST_TILES
"""Squares of the grid, with or without tissue."""
LARGEST_TILE_PX = 16_384
MOST_PIXELS_WITHOUT_PYRAMID = 200_000**2
# A 10x scan may stand in for 20x; enlarging further would invent the detail that the scale promises.
MOST_ENLARGEMENT = 2.1
_OVERVIEW_MPP = 16
_LARGEST_OVERVIEW_PX = 4096
_CHUNK_PX = 4096, 512  # low, since a stripped file decodes whole rows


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


def plan_tiles(
    slide: Slide, *, tile_px: int, mpp: float, tissue: str = "mask", within: BaseGeometry | None = None
) -> Tiling:
    """The tiles, without overlap, that hold tissue and are centred `within`. Each spans `tile_px * mpp` microns."""
    side = _tile_side(slide, tile_px, mpp)
    wanted = max(min(_OVERVIEW_MPP / slide.mpp, side / 4), max(slide.width, slide.height) / _LARGEST_OVERVIEW_PX)
    overview, downsample = read_overview(slide, wanted)
    if not is_brightfield(overview):
        raise HistoflowError(f"{slide.path}: the background is dark, so this is not a brightfield slide")
    everything = np.ones(overview.shape[:2], bool)
    masks = find_tissue(overview) if tissue == "mask" else Masks(everything, ~everything)
    coords = tiles_on_mask(masks.tissue | masks.doubtful, downsample, slide.level_sizes[0], side)
    if within is not None and len(coords):
        shapely.prepare(within)
        if not len(coords := coords[shapely.contains_xy(within, coords + side / 2)]):
            raise HistoflowError(f"{slide.path}: no tile of tissue is centred inside its outlines")
    if len(coords) > MOST_TILES:
        raise HistoflowError(f"{slide.path}: {len(coords):,} tiles is over the limit of {MOST_TILES:,}")
    tiling = replace(Tiling.of(slide, coords, side, tile_px), overview=overview, overview_downsample=downsample)
    if tissue == "brightness":
        kept = np.array([not _is_blank(read_tile(slide, tiling, corner)) for corner in coords], bool)
    else:
        kept = _hold_tissue(slide, tiling, masks)
    if not kept.any():
        raise HistoflowError(f"{slide.path}: no tissue found" + " inside its outlines" * (within is not None))
    return replace(tiling, coords=coords[kept])


def _tile_side(slide: Slide, tile_px: int, mpp: float) -> int:
    """In level-0 pixels. What cannot be tiled is refused here, before any pixel is read."""
    side, size = max(1, round(tile_px * mpp / slide.mpp)), f"{slide.path}: {slide.width} x {slide.height} px"
    if slide.mpp > MOST_ENLARGEMENT * mpp:
        raise HistoflowError(
            f"{slide.path}: scanned at {slide.mpp:g} microns per pixel, too coarse for tiles at {mpp:g}"
        )
    if max(slide.width, slide.height) < side:
        raise HistoflowError(f"{size} is smaller than one tile of {side} px")
    if (places := -(-slide.width // side) * -(-slide.height // side)) > MOST_PLACES:
        raise HistoflowError(f"{size} has room for {places:,} tiles, which is over the limit of {MOST_PLACES:,}")
    if (read := round(side / slide.downsamples[slide.level_for(side / tile_px)])) > LARGEST_TILE_PX:
        raise HistoflowError(f"{slide.path}: a tile of {read:,} px is over the limit of {LARGEST_TILE_PX:,} a side")
    return side


def _hold_tissue(slide: Slide, tiling: Tiling, masks: Masks) -> np.ndarray:
    """A tile that only has a pen's colour gets a closer look, if the scan is fine enough to show cells."""
    sure = tiles_on_mask(masks.tissue, tiling.overview_downsample, slide.level_sizes[0], tiling.side)
    kept = np.isin(tiling.coords @ [1, slide.width], sure @ [1, slide.width])
    if not kept.all() and slide.mpp <= DETAIL_MPP:
        inner = masks.doubtful & shrunk(masks.tissue | masks.doubtful, 1)  # a stroke's rim is detail too
        kept[~kept] = [_shows_cells(slide, tiling, corner, inner) for corner in tiling.coords[~kept]]
    return kept


def _shows_cells(slide: Slide, tiling: Tiling, corner: np.ndarray, doubtful: np.ndarray) -> bool:
    close = replace(tiling, level=slide.level_for(DETAIL_MPP / slide.mpp))
    side = max(1, round(tiling.side * slide.mpp / DETAIL_MPP))
    grey = Image.fromarray(read_tile(slide, close, corner)).convert("L").resize((side, side), Image.Resampling.BOX)
    centres = (corner[:, None] + (np.arange(side) + 0.5) * tiling.side / side) / tiling.overview_downsample
    columns, rows = centres.astype(int)
    where = doubtful.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
    return has_detail(np.asarray(grey), where & (rows < len(doubtful))[:, None] & (columns < doubtful.shape[1]))


def _is_blank(tile: np.ndarray) -> bool:
    """The CTMIL paper's rule."""
    return bool(tile.mean() > 230 and tile.std() < 15)


def is_background(tile: np.ndarray) -> bool:
    """The G-AI-TIL paper's rule: over half of the pixels are lighter than grey 220."""
    return sum(Image.fromarray(tile).convert("L").histogram()[221:]) > tile.shape[0] * tile.shape[1] / 2


def tiles_on_mask(mask: np.ndarray, downsample: float, size: tuple[int, int], side: int) -> np.ndarray:
    """What lies past the right and bottom edges counts as glass, so a margin of glass would change nothing."""
    columns, rows = -(-size[0] // side), -(-size[1] // side)
    covered = 0, 0, columns * side / downsample, rows * side / downsample
    across, down = (np.clip(size[axis] / downsample - np.arange(mask.shape[1 - axis]), 0, 1) for axis in (0, 1))
    padded = np.zeros((max(mask.shape[0], int(covered[3]) + 1), max(mask.shape[1], int(covered[2]) + 1)), np.float32)
    padded[: mask.shape[0], : mask.shape[1]] = mask * across.astype(np.float32) * down.astype(np.float32)[:, None]
    shares = Image.fromarray(padded).resize((columns, rows), Image.Resampling.BOX, covered)
    return np.argwhere(np.asarray(shares) >= LEAST_TISSUE_SHARE)[:, ::-1].astype(np.int64) * side


def read_tile(slide: Slide, tiling: Tiling, corner: np.ndarray) -> np.ndarray:
    """One tile's RGB pixels, at the size that it has on the level read."""
    downsample = slide.downsamples[tiling.level]
    side = max(1, round(tiling.side / downsample))
    # Rounding must not push a tile that ends at the slide's edge over it.
    left, top = (
        min(round(start / downsample), max(length - side, 0))
        if start + tiling.side <= full
        else round(start / downsample)
        for start, length, full in zip(corner, slide.level_sizes[tiling.level], slide.level_sizes[0], strict=True)
    )
    return slide.read(tiling.level, left, top, side, side)


def read_overview(slide: Slide, downsample: float) -> tuple[np.ndarray, float]:
    """The whole slide, small, and its exact downsample. Read in chunks, since a slide may have no pyramid."""
    level = slide.level_for(downsample)
    factor = max(1, round(downsample / slide.downsamples[level]))
    width, height = slide.level_sizes[level]
    if width * height > MOST_PIXELS_WITHOUT_PYRAMID:
        raise HistoflowError(
            f"{slide.path}: {width} x {height} px with no smaller level is over the limit of "
            f"{MOST_PIXELS_WITHOUT_PYRAMID:,} pixels; save it as a pyramid"
        )
    across, down = (factor * max(1, length // factor) for length in _CHUNK_PX)
    overview = Image.new("RGB", (-(-width // factor), -(-height // factor)))
    for top in range(0, height, down):
        for left in range(0, width, across):
            pixels = slide.read(level, left, top, min(across, width - left), min(down, height - top))
            overview.paste(Image.fromarray(pixels).reduce(factor), (left // factor, top // factor))
    return np.asarray(overview), factor * slide.downsamples[level]
