"""The same jobs through each interface, on a usual input and on one ten times its size. Every input is synthetic.

python -m benchmarks.interfaces [--part cohorts survival bags images]
"""

import argparse
import base64
import contextlib
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import histoflow
from benchmarks.common import HISTOFLOW, measure, seconds, synthetic_cohort
from histoflow.slides.synthetic import draw_tissue, write_slide
from histoflow.tracking.servers import loopback_session, model_server

PROJECT = Path(__file__).absolute().parents[1]
STUDY = """
models:
  amil: {set: {max_epochs: 3}}
  mean: {set: {max_epochs: 3}}
ensembles: {both: [amil, mean]}
"""


def time_command(name: str, positional: dict[str, object], /, *, in_project: bool = False, **options: object) -> None:
    """`{n}` in an option becomes the interface's name, for a job that would otherwise reuse the last one's work."""

    def given(interface: str) -> dict[str, object]:
        return {key: own.format(n=interface) if isinstance(own, str) else own for key, own in options.items()}

    words = [word for value in positional.values() for word in _each(value)]
    pairs = ((f"--{key.replace('_', '-')}", *[value] * (value is not True)) for key, value in given("cli").items())
    run = measure(*HISTOFLOW, name, *words, *(word for pair in pairs for word in pair))
    in_python = seconds(partial(getattr(histoflow, name.replace("-", "_")), *positional.values(), **given("python")))
    line = f"  {name}: command line {run.seconds:.1f} s, Python {in_python:.1f} s"
    if in_project:
        values = {key: ",".join(map(str, _each(value))) for key, value in (positional | given("project")).items()}
        parameters = (word for key, value in values.items() for word in ("-P", f"{key}={value}"))
        command = sys.executable, "-m", "mlflow", "run", PROJECT, "-e", name, "--env-manager", "local", *parameters
        line += f", MLproject {measure(*command).seconds:.1f} s"
    print(line, flush=True)


def _each(value: object) -> list:
    return value if isinstance(value, list) else [value]


def time_cohort(folder: Path, patients: int) -> None:
    print(f"{patients:,} patients, 50 tiles of 384 features each")
    table, bags = synthetic_cohort(folder / f"cohort{patients}-", patients, 50, 384)
    name, out, timed = f"m{patients}", folder / f"out{patients}", partial(time_command, in_project=patients < 10_000)
    uri, labelled = f"models:/{name}/1", {"features": bags, "target": "label"}
    timed("check", {"table": table}, features=bags, out=folder / "check.html")
    timed("train", {"table": table}, **labelled, set="max_epochs=3", name=name, out=out)
    timed("crossval", {"table": table}, **labelled, model="amil", set="max_epochs=1")
    timed("evaluate", {"uri": uri, "table": out / "split.csv"}, features=bags)
    timed("predict", {"uri": uri, "inputs": bags}, out=out / "all.csv")
    timed("drift", {"uri": uri, "inputs": bags})
    timed("compare", {"files": [out / "predictions.csv"] * 2}, target="label")
    timed("ensemble", {"uris": [uri, f"models:/{name}/2"]}, name=name)
    timed("promote", {"name": name, "version": 1}, to="production", dry_run=True)
    for version in range(1, 5):
        histoflow.promote(name, version, to="staging")
    timed("rollback", {"name": name}, alias="staging")
    timed("models", {"name": name})
    (study := folder / "study.yaml").write_text(STUDY)
    timed("study", {"definition": study}, table=table, **labelled, out=f"{out}-{{n}}")


def time_images(folder: Path, tiles: int) -> None:
    print(f"{tiles:,} tiles of 224 px, loose and as one slide, with resnet18")
    rng, name, timed = np.random.default_rng(tiles), f"tiles{tiles}", partial(time_command, in_project=tiles < 1000)
    drawn = [draw_tissue(rng, 224, nucleus_px=9 + 5 * (n % 2), nuclei_per_megapixel=1500) for n in range(tiles)]
    for number, tile in enumerate(drawn):
        (own := folder / name / ("normal", "tumour")[number % 2]).mkdir(parents=True, exist_ok=True)
        tile.save(own / f"{number}.png")
    rows = [np.hstack(row) for row in np.array_split(np.array(drawn), tiles // 20)]
    pixels = np.pad(np.vstack(rows), ((448, 448), (448, 448), (0, 0)), constant_values=243)
    write_slide(slide := folder / f"{name}.svs", Image.fromarray(pixels), 0.5)
    timed("extract", {"slides": slide}, backbone="resnet18", tile_px=224, out=f"{folder / name}-bags-{{n}}")
    stage = {"model": "resnet18", "positive": "tumour", "mpp": 0.5, "name": name}
    timed("train-tiles", {"folder": folder / name}, **stage)
    both = histoflow.train_tiles(folder / name, **stage, lesion_model=f"models:/{name}/1", set="augmented_copies=0")
    timed("til", {"uri": both["model_uri"], "slides": slide}, out=f"{folder / name}-{{n}}.csv")


def time_survival(folder: Path, patients: int) -> None:
    print(f"{patients:,} patients, a marker and three covariates")
    rng, table = np.random.default_rng(0), folder / f"survival{patients}.csv"
    frame = pd.DataFrame(rng.normal(size=(patients, 4)), columns=list("abcd"))
    frame.assign(days=rng.exponential(500 * np.exp(frame["a"])).round(), dead=rng.integers(2, size=patients)).to_csv(
        table
    )
    options = {"time": "days", "event": "dead", "marker": "a", "covariates": "b,c,d", "out": folder / "survival"}
    time_command("survival", {"table": table}, **options, in_project=patients < 10_000)


def time_bags(folder: Path) -> None:
    table, bags = synthetic_cohort(folder / "small", 40, 50, 384)
    uri = histoflow.train(table, features=bags, target="label", set="max_epochs=1")["model_uri"]
    with model_server(uri, {}) as address:
        for tiles in (10, 50_000):
            bag = next(synthetic_cohort(folder / f"bag{tiles}-", 1, tiles, 384)[1].iterdir())
            request = {"dataframe_records": [{"bag": base64.b64encode(bag.read_bytes()).decode()}]}
            trips = [
                seconds(lambda r=request: loopback_session().post(address, json=r).raise_for_status()) for _ in range(5)
            ]
            print(f"a bag of {tiles:,} tiles: HTTP {sorted(trips)[2]:.2f} s")
            time_command("explain", {"uri": uri, "inputs": bag}, out=folder / "maps", in_project=tiles == 10)


PARTS = {
    "cohorts": [partial(time_cohort, patients=count) for count in (1000, 10_000)],
    "survival": [partial(time_survival, patients=count) for count in (1000, 10_000)],
    "bags": [time_bags],
    "images": [partial(time_images, tiles=count) for count in (100, 1000)],
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().part
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        for part in parts:
            for job in PARTS[part]:
                job(Path(temporary))
