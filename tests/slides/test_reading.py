import numpy as np
import openslide
import pytest
import tifffile
from helpers import data
from PIL import Image

from histoflow.slides.direct import open_direct_level
from histoflow.slides.finding import find_slides
from histoflow.slides.slide import Slide


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "CMU-1-Small-Region.jpeg.tiff", None])
def test_direct_decoding_gives_openslides_pixels(name, slides):
    path = data(f"slides/{name}") if name else slides / "s1.svs"
    oracle, rng = openslide.OpenSlide(path), np.random.default_rng(0)
    for level, (width, height) in enumerate(oracle.level_dimensions):
        direct, scale = open_direct_level(path, (width, height)), int(oracle.level_downsamples[level])
        corners = [
            (0, 0),
            (width - 200, height - 260),
            *rng.integers((width - 200, height - 260), size=(8, 2)).tolist(),
        ]
        for left, top in corners:
            expected = oracle.read_region((left * scale, top * scale), level, (200, 260)).convert("RGB")
            np.testing.assert_array_equal(direct.read(left, top, 200, 260), expected)


def test_a_jpeg_slide_is_read_directly_and_jpeg_2000_through_openslide():
    for name, is_direct in (("CMU-1-Small-Region.svs", True), ("tcga-cr-7395-01a-01-ts1.svs", False)):
        with Slide(data(f"slides/{name}"), 0.5) as slide:
            expected = openslide.OpenSlide(slide.path).read_region((900, 1000), 0, (300, 300)).convert("RGB")
            np.testing.assert_array_equal(slide.read(0, 900, 1000, 300, 300), expected)
            assert (slide._direct[0] is not None) == is_direct


@pytest.mark.parametrize("damage", [bytes(600), b"\xff\xd9" * 300])
def test_a_damaged_block_is_refused_and_never_painted_over(damage, slides, refusal):
    path = slides / "s0.svs"
    with tifffile.TiffFile(path) as tiff:
        middle = tiff.pages[0].dataoffsets[12] + tiff.pages[0].databytecounts[12] // 2
    with path.open("r+b") as file:
        file.seek(middle)
        file.write(damage)
    with Slide(path) as slide:
        slide.read(0, 0, 0, 256, 256)
        assert "s0.svs: damaged image data" in refusal(slide.read, 0, 512, 512, 256, 256)


def test_unscanned_blocks_are_white(tmp_path):
    blocks = iter([np.full((256, 256, 3), 90, np.uint8), None])
    options = {"shape": (256, 512, 3), "dtype": "uint8", "tile": (256, 256), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "sparse.tif", blocks, **options)
    with Slide(tmp_path / "sparse.tif", 0.5) as slide:
        pixels = slide.read(0, 0, 0, 512, 256)
    assert (pixels[:, :256] == 90).all()
    assert (pixels[:, 256:] == 255).all()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("tcga-cr-7395-01a-01-ts1.svs", "does not state its microns per pixel"),
        ("CMU-1-Small-Region.jpeg.tiff", "0.00499 microns per pixel is not a microscope's scale"),
        ("RGB-8bit.czi", "cannot be opened"),
    ],
)
def test_scale_is_never_guessed_and_unknown_formats_are_named(name, cause, refusal):
    message = refusal(Slide, data(f"slides/{name}"))
    assert name in message
    assert cause in message


def test_a_screen_resolution_is_not_a_scale(tmp_path, refusal):
    pixels = np.asarray(Image.new("RGB", (512, 512), "pink"))
    tifffile.imwrite(tmp_path / "a.tif", pixels, tile=(256, 256), resolution=(72, 72), resolutionunit="inch")
    assert "mpp" in refusal(Slide, tmp_path / "a.tif")


def test_finding_cuts_only_the_last_suffix_and_lists_unreadable_formats(tmp_path):
    for name in ("a.1.SVS", "deep/b.vsi", "notes.txt", "._a.1.SVS"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert set(find_slides([tmp_path, tmp_path / "a.1.SVS"])) == {"a.1", "b"}


def test_a_dicom_series_is_one_slide():
    found = find_slides([data("slides")])
    assert {name for name, path in found.items() if "dicom" in str(path.relative_to(data()))} == {
        "dicom-CMU-1-Small-Region",
        "sm_image",
    }


def test_one_name_in_two_folders_is_refused_with_both_paths(tmp_path, refusal):
    for folder in "xy":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.svs").touch()
    message = refusal(find_slides, [tmp_path])
    assert "x/a.svs" in message
    assert "y/a.svs" in message
