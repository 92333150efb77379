import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import data, read_rows, write_rows
from PIL import Image

import histoflow
from histoflow.features.bags import read_bag
from histoflow.slides.synthetic import GLASS, write_slide

QUICK = {"backbone": "resnet18", "tile_px": 256, "input_px": 64}


def test_bad_slides_fail_by_name_and_the_rest_finish(slides, tmp_path):
    (slides / "s0.svs").write_bytes((slides / "s0.svs").read_bytes()[:40_000])
    write_slide(slides / "blank.svs", Image.new("RGB", (1024, 1024), GLASS), 0.5)
    with pytest.raises(histoflow.PartialFailureError, match="2 of 4 slides failed") as caught:
        histoflow.extract(slides, out=tmp_path / "f", **QUICK)
    assert set(caught.value.result["failed"]) == {"blank", "s0"}
    assert (
        {path.stem for path in tmp_path.glob("f/*.h5")}
        == {p.stem for p in tmp_path.glob("f/thumbnails/*")}
        == {"s1", "s2"}
    )
    assert [row["status"] for row in read_rows(tmp_path / "f/manifest.csv")] == ["failed"] * 2 + ["extracted"] * 2


def test_only_bags_of_the_same_slide_and_recipe_are_reused(slides, tmp_path):
    def extracted(**changes):
        return histoflow.extract(slides, out=tmp_path / "f", **QUICK | changes)["extracted"]

    assert extracted() == 3
    first = (tmp_path / "f/s1.h5").read_bytes()
    os.utime(slides / "s0.svs", (0, 0))
    assert extracted(backbone="timm/resnet18.a1_in1k") == 0
    shutil.copy(slides / "s2.svs", slides / "s1.svs")
    assert extracted() == 1
    assert [path.read_bytes() for path in tmp_path.glob("f/replaced/*") if path.suffix != ".jpg"] == [first]
    assert extracted(table=write_rows(tmp_path / "t.csv", [{"slide_id": "s0", "mpp": 0.25}])) == 1
    assert read_bag(tmp_path / "f/s0.h5").origin["tile_side_level0"] == 512
    assert extracted(mpp=0.6) == 3
    assert extracted() == 0  # the bags of the first recipe come back from where they were set aside
    assert read_bag(tmp_path / "f/s0.h5").origin["tile_side_level0"] == 256
    assert len(list(tmp_path.glob("f/thumbnails/*"))) == 3


def test_a_table_gives_the_scale_that_a_file_lacks(tmp_path):
    slide = data("slides/CMU-1-Small-Region.jpeg.tiff")
    table = write_rows(tmp_path / "t.csv", [{"slide_id": slide.name, "mpp": "0,499"}])
    histoflow.extract([slide, data("slides/CMU-1-Small-Region.svs")], out=tmp_path, table=table, **QUICK)
    given, stated = (read_bag(path) for path in sorted(tmp_path.glob("*.h5")))
    assert given.origin["tile_side_level0"] == stated.origin["tile_side_level0"] == 257


def test_several_backbones_give_what_each_gives_alone(slides, tmp_path):
    options = QUICK | {"backbone": ["resnet18", "resnet50"]}
    histoflow.extract(slides, out=tmp_path / "both", **options)
    histoflow.extract(slides, out=tmp_path / "alone", **QUICK | {"backbone": "resnet50"})
    np.testing.assert_array_equal(
        *(read_bag(tmp_path / name / "s1.h5").features for name in ("both/resnet50", "alone"))
    )


def test_a_killed_run_resumes_to_the_result_of_a_clean_one(slides, tmp_path):
    options = ["--backbone", "resnet18", "--tile-px", "128"]
    process = subprocess.Popen(
        [sys.executable, "-m", "histoflow", "extract", slides, "--out", tmp_path / "f", *options]
    )
    while process.poll() is None and not (tmp_path / "f/s0.h5").exists():
        time.sleep(0.01)
    process.kill(), process.wait()
    finished = len(list(tmp_path.glob("f/*.h5")))
    assert 0 < finished < 3
    assert histoflow.extract(slides, out=tmp_path / "f", backbone="resnet18", tile_px=128)["reused"] == finished
    histoflow.extract(slides, out=tmp_path / "clean", backbone="resnet18", tile_px=128)
    for name in ("s0.h5", "s1.h5", "s2.h5"):
        np.testing.assert_array_equal(*(read_bag(tmp_path / folder / name).features for folder in ("f", "clean")))
