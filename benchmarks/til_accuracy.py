"""G-TIL-CNN on real colorectal tiles in pseudo-colour, and the index on mosaics with a known share of lymphocytes.

python -m benchmarks.til_accuracy [--part tiles index] [--lesion-model resnet50] [--lesion-set max_epochs=3]
"""

import argparse
import contextlib
import runpy
import tempfile
from pathlib import Path

import pandas as pd
from PIL import Image

import histoflow
from benchmarks.common import DATA, mosaics
from histoflow.reports.pages import interval


def cross_validate_tiles() -> None:
    stained = runpy.run_path(str(DATA.parent / "tools/make_mosaics.py"))["stained"]
    for source in DATA.glob("patches/kather2016-grey/*/*"):
        (folder := Path("kather", source.parent.name)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(stained(source)).save(folder / source.name)
    metrics = histoflow.train_tiles("kather", model="g-til-cnn", positive="LYMPHO", folds=5)["metrics"]
    for name in ("auroc_fold_mean", "auroc", "accuracy", "kappa"):
        print(f"g-til-cnn, five folds: {name} {interval(metrics, name)}", flush=True)


def index_on_mosaics(lesion_model: str, settings: list[str]) -> None:
    slides = mosaics("til", Path("til"))
    lesion = histoflow.train_tiles("til/tiles/lesion", model=lesion_model, non_lesion="non_lesion", set=settings)
    both = histoflow.train_tiles(
        "til/tiles/til", model="g-til-cnn", mpp=0.24, lesion_model=lesion["model_uri"], name="til"
    )
    histoflow.til(both["model_uri"], slides, out="til.csv")
    rows = pd.read_csv("til.csv").merge(pd.read_csv("til/slides.csv"), on="slide_id")
    error, found = (rows["til_index"] - rows["true_index"]).abs().mean(), rows["til_index"].corr(rows["true_index"])
    print(f"{lesion_model} and g-til-cnn: mean error {error:.1f} points, Pearson r {found:.3f}", flush=True)
    print(f"fusion weights {both['fusion_weights']}; stain {rows['stain_quality'].value_counts().to_dict()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=["tiles", "index"], default=["tiles", "index"])
    parser.add_argument("--lesion-model", default="resnet50")
    parser.add_argument("--lesion-set", nargs="*", default=[])
    parser.add_argument("--folder", help="work here, and keep the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(arguments.folder or temporary):
        if "tiles" in arguments.part:
            cross_validate_tiles()
        if "index" in arguments.part:
            index_on_mosaics(arguments.lesion_model, arguments.lesion_set)
