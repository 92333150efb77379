"""Each synthetic input of the test data's `make_cases.py` gives its right result."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import data, read_rows

import histoflow
from histoflow.features.bags import read_bag

pytestmark = pytest.mark.slow
QUICK = {"backbone": "resnet18", "input_px": 32}
FAST = {"model": "mean", "set": "max_epochs=1"}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run([sys.executable, data("../tools/make_cases.py"), folder], check=True)
    return folder


def extracted(slides, out, **options):
    """Each slide's tiles as (column, row), or the cause of its failure."""
    try:
        result = histoflow.extract(slides, out=out, **QUICK, **options)
    except histoflow.PartialFailureError as error:
        result = error.result
    bags = {file.stem: read_bag(file) for file in out.glob("*.h5")}
    return {name: {*map(tuple, (bag.coords // 512).tolist())} for name, bag in bags.items()} | result["failed"]


def square(start, end):
    return {(x, y) for x in range(start, end) for y in range(start, end)}


def test_both_halves_of_an_immunostain_are_kept(cases, tmp_path):
    assert extracted(cases / "ihc", tmp_path) == {"half_negative": square(1, 5)}


def test_tinted_glass_is_no_tissue(cases, tmp_path):
    found = extracted(cases / "tinted_glass", tmp_path)
    assert (found["yellow"], found["blank"].endswith("no tissue found")) == (square(1, 3), True)


def test_a_second_scene_is_refused(cases, tmp_path):
    assert "holds 2 scans" in extracted(cases / "two_scenes", tmp_path)["a.ome"]


def test_a_tenth_of_the_scale_is_refused_by_extract_and_check(cases, tmp_path, refusal):
    assert "not a microscope's scale" in extracted(cases / "tenth_of_scale", tmp_path)["a"]
    assert "0.0504" in refusal(histoflow.check, slides=cases / "tenth_of_scale", out=tmp_path / "c.html")
    assert histoflow.extract(cases / "tenth_of_scale", out=tmp_path, slide_mpp=0.504, **QUICK)["tiles"] == 144


def test_unusual_tiffs_are_read_in_true_colours(cases, tmp_path):
    names = "scale_in_tags", "rgba_pages.ome", "twelve_bit.ome"
    assert extracted(cases / "refused_slides", tmp_path) == dict.fromkeys(names, square(1, 3)) | {
        "black_fill": square(2, 4)
    }
    first, second = (read_bag(tmp_path / f"{name}.h5").features for name in names[1:])
    np.testing.assert_array_equal(first, second)


def test_zarr_and_dicom_without_a_suffix_are_read(cases, tmp_path):
    found = extracted(cases / "skipped_slides", tmp_path / "a")
    (dicom,) = extracted(data("slides/dicom-CMU-1-Small-Region"), tmp_path / "b").values()
    assert found == {"plain": square(0, 2), "b.ome": square(0, 2), "series": dicom}


def test_outlines_keep_their_holes_and_their_place(cases, tmp_path):
    assert extracted(cases / "outlines/slides", tmp_path, outlines=cases / "outlines/outlines") == {
        "camelyon16": square(0, 4) - square(1, 3),
        "old_cells": square(0, 2),
        "null_geometry": square(0, 2),
        "sparse": square(2, 4),
    }


@pytest.mark.parametrize(
    ("case", "target", "patients", "patient_of"),
    [
        ("patients_in_names", "stage", 20, lambda slide: slide[:11]),
        ("unknown_patient_column", "idh", 30, lambda slide: int(slide[1:]) // 3),
    ],
)
def test_no_patient_is_on_two_sides(case, target, patients, patient_of, cases, client):
    result = histoflow.train(
        cases / case / "labels.csv", features=cases / case / "features", target=target, out="o", **FAST
    )
    sides = {(patient_of(row["slide_id"]), row["split"]) for row in read_rows("o/split.csv")}
    assert len(sides) == sum(result["patients"].values()) == patients


def test_a_leading_axis_is_read_and_a_half_copied_bag_refused(cases, refusal):
    assert read_bag(cases / "odd_bags/leading_axis/a.h5").features.shape == (6, 8)
    assert "75 of its 100 rows" in refusal(read_bag, cases / "odd_bags/half_copied/a.h5")
