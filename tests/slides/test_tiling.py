import numpy as np
import pytest
from helpers import data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from histoflow.slides.slide import Slide
from histoflow.slides.synthetic import GLASS, draw_slide, write_slide
from histoflow.slides.tiling import LEAST_TISSUE_SHARE, plan_tiles, read_tile, tiles_on_mask
from histoflow.slides.tissue import tissue_mask


def tiles_of(path, tile_px=224, mpp=0.5):
    with Slide(path) as slide:
        tiling = plan_tiles(slide, tile_px=tile_px, mpp=mpp)
        return tiling, [read_tile(slide, tiling, corner) for corner in tiling.coords]


def test_tiles_show_the_same_tissue_whatever_the_scan_resolution(tmp_path):
    image = draw_slide(np.random.default_rng(0), 2048, lesion=True)
    write_slide(tmp_path / "40x.svs", image, 0.25, downsamples=(1, 2, 8))
    write_slide(tmp_path / "20x.svs", image.reduce(2), 0.5)
    (fine, fine_tiles), (coarse, coarse_tiles) = tiles_of(tmp_path / "40x.svs"), tiles_of(tmp_path / "20x.svs")
    assert (fine.side, fine.level, coarse.side, coarse.level) == (448, 1, 224, 0)
    np.testing.assert_array_equal(fine.coords, 2 * coarse.coords)
    np.testing.assert_array_equal(fine_tiles, coarse_tiles)


def test_mpp_decides_the_side_and_no_level_is_enlarged(tmp_path):
    write_slide(tmp_path / "a.svs", draw_slide(np.random.default_rng(0), 1200, lesion=False), 0.243)
    tiling, tiles = tiles_of(tmp_path / "a.svs")
    assert (tiling.side, tiling.level, tiles[0].shape) == (461, 0, (461, 461, 3))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 7), st.integers(0, 6), st.integers(0, 99))
def test_grid_keeps_exactly_the_whole_tiles_with_enough_tissue(columns, rows, cell, spare, seed):
    spare %= cell
    mask = np.random.default_rng(seed).random((rows * cell + spare, columns * cell + spare)) < 0.12
    kept = tiles_on_mask(mask, 8, (8 * mask.shape[1], 8 * mask.shape[0]), 8 * cell)
    expected = [
        [8 * x, 8 * y]
        for y in range(0, rows * cell, cell)
        for x in range(0, columns * cell, cell)
        if mask[y : y + cell, x : x + cell].mean() >= LEAST_TISSUE_SHARE
    ]
    assert kept.tolist() == expected


def test_pale_and_dark_pieces_are_kept_and_ink_and_grey_edges_are_not():
    image = Image.new("RGB", (700, 100), GLASS)
    pieces = [
        (150, 60, 150),
        (238, 218, 232),
        (150, 110, 70),
        (30, 140, 90),
        (20, 90, 190),
        (25, 25, 25),
        (170, 170, 170),
    ]
    for place, colour in enumerate(pieces):
        ImageDraw.Draw(image).rectangle((100 * place + 30, 20, 100 * place + 70, 80), colour)
    assert tissue_mask(np.asarray(image))[50, 50::100].tolist() == [True] * 3 + [False] * 4


def test_a_slide_with_no_glass_keeps_every_tile(tmp_path):
    tissue = Image.open(sorted(data("patches/lc25000-lung-768/lung_aca").iterdir())[0])
    write_slide(tmp_path / "full.svs", tissue, 0.5, downsamples=(1,))
    assert len(tiles_of(tmp_path / "full.svs", 256)[1]) == 9


@pytest.mark.parametrize(
    ("colour", "mpp", "cause"),
    [
        (GLASS, 0.5, "no tissue"),
        ((5, 5, 5), 0.5, "not a brightfield"),
        ("pink", 4, "too coarse"),
        ("pink", 0.1, "smaller"),
    ],
)
def test_slides_that_cannot_give_tiles_say_why(colour, mpp, cause, tmp_path, refusal):
    write_slide(tmp_path / "a.svs", Image.new("RGB", (1024, 1024), colour), mpp)
    assert cause in refusal(tiles_of, tmp_path / "a.svs")
