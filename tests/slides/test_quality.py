import numpy as np
import pytest
from helpers import data
from PIL import Image, ImageFilter

from histoflow.slides.quality import slide_quality
from histoflow.slides.slide import Slide
from histoflow.slides.synthetic import write_slide
from histoflow.slides.tiling import plan_tiles


@pytest.fixture(params=["skin", "colon"])
def real(request):
    if request.param == "skin":
        return Image.open(data("slides/CMU-1-Small-Region.svs")).crop((600, 1400, 1724, 2524))
    tiles = [
        np.asarray(Image.open(path).convert("RGB")) for path in sorted(data("patches/crc-val-he-7k").glob("[MNST]*/*"))
    ]
    return Image.fromarray(np.vstack([np.hstack(tiles[row::16][:4]) for row in range(4)]))


def quality_of(image, folder, mpp=0.5):
    write_slide(folder / "a.svs", image, mpp)
    with Slide(folder / "a.svs") as slide:
        return slide_quality(slide, plan_tiles(slide, tile_px=224, mpp=max(mpp, 0.5)))


def stained(image, factor):
    return Image.fromarray((243 * (np.asarray(image) / 243) ** factor).clip(0, 255).astype(np.uint8))


@pytest.mark.slow
def test_blur_and_fading_are_flagged_apart(real, tmp_path):
    blurred = real.filter(ImageFilter.GaussianBlur(4))
    plain, faded = quality_of(real, tmp_path), quality_of(stained(real, 0.25), tmp_path)
    assert (plain.quality, faded.quality) == ("ok", "faded")
    assert faded.sharpness == pytest.approx(plain.sharpness, rel=0.15)
    assert quality_of(blurred, tmp_path).quality == "blurred"
    assert quality_of(stained(blurred, 0.25), tmp_path).quality == "blurred, faded"
    assert quality_of(stained(real, 0.7), tmp_path).quality == "ok"


@pytest.mark.slow
def test_the_scan_resolution_changes_no_verdict_and_a_coarse_scan_has_no_sharpness(real, tmp_path):
    doubled = real.resize((2 * real.width, 2 * real.height), Image.Resampling.LANCZOS)
    assert quality_of(doubled, tmp_path, 0.25).sharpness == pytest.approx(
        quality_of(real, tmp_path).sharpness, rel=0.15
    )
    assert quality_of(real.reduce(4), tmp_path, 2)[:2] == ("ok", None)
