"""The same jobs through each interface, on a usual cohort and on one ten times its size. The bags are synthetic.

python -m benchmarks.interfaces
"""

import base64
import contextlib
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import histoflow
from benchmarks.common import HISTOFLOW, measure, seconds, synthetic_cohort
from histoflow.tracking.servers import loopback_session, model_server

PROJECT = Path(__file__).absolute().parents[1]


def time_command(name: str, positional: dict[str, object], /, *, in_project: bool = False, **options: object) -> None:
    words = [word for value in positional.values() for word in (value if isinstance(value, list) else [value])]
    pairs = ((f"--{key.replace('_', '-')}", *[value] * (value is not True)) for key, value in options.items())
    run = measure(*HISTOFLOW, name, *words, *(word for pair in pairs for word in pair))
    in_python = seconds(partial(getattr(histoflow, name), *positional.values(), **options))
    line = f"  {name}: command line {run.seconds:.1f} s, Python {in_python:.1f} s"
    if in_project:
        parameters = (word for key, value in (positional | options).items() for word in ("-P", f"{key}={value}"))
        command = sys.executable, "-m", "mlflow", "run", PROJECT, "-e", name, "--env-manager", "local", *parameters
        line += f", MLproject {measure(*command).seconds:.1f} s"
    print(line, flush=True)


def time_cohort(folder: Path, patients: int) -> None:
    print(f"{patients:,} patients, 50 tiles of 384 features each")
    table, bags = synthetic_cohort(folder / f"cohort{patients}-", patients, 50, 384)
    name, out, usual = f"m{patients}", folder / f"out{patients}", patients < 10_000
    time_command("check", {"table": table}, features=bags, out=folder / "check.html", in_project=usual)
    time_command(
        "train",
        {"table": table},
        features=bags,
        target="label",
        set="max_epochs=3",
        name=name,
        out=out,
        in_project=usual,
    )
    time_command("evaluate", {"uri": f"models:/{name}/1", "table": out / "split.csv"}, features=bags)
    time_command("predict", {"uri": f"models:/{name}/1", "inputs": bags}, out=out / "all.csv", in_project=usual)
    time_command("drift", {"uri": f"models:/{name}/1", "inputs": bags})
    time_command("promote", {"name": name, "version": 1}, to="production", dry_run=True)
    time_command("models", {"name": name})
    time_command("compare", {"files": [out / "predictions.csv"] * 2}, target="label")


def time_survival(folder: Path, patients: int) -> None:
    print(f"{patients:,} patients, a marker and three covariates")
    rng, table = np.random.default_rng(0), folder / f"survival{patients}.csv"
    frame = pd.DataFrame(rng.normal(size=(patients, 4)), columns=list("abcd"))
    frame.assign(days=rng.exponential(500 * np.exp(frame["a"])).round(), dead=rng.integers(2, size=patients)).to_csv(
        table
    )
    options = {"time": "days", "event": "dead", "marker": "a", "covariates": "b,c,d", "out": folder / "survival"}
    time_command("survival", {"table": table}, **options, in_project=patients < 10_000)


def time_bags(folder: Path, uri: str) -> None:
    with model_server(uri, {}) as address:
        for tiles in (10, 50_000):
            bag = next(synthetic_cohort(folder / f"bag{tiles}-", 1, tiles, 384)[1].iterdir())
            request = {"dataframe_records": [{"bag": base64.b64encode(bag.read_bytes()).decode()}]}
            trips = [
                seconds(lambda r=request: loopback_session().post(address, json=r).raise_for_status()) for _ in range(5)
            ]
            print(f"a bag of {tiles:,} tiles: HTTP {sorted(trips)[2]:.2f} s")
            time_command("explain", {"uri": uri, "inputs": bag}, out=folder / "maps")


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        for patients in (1000, 10_000):
            time_cohort(Path(temporary), patients)
        for patients in (1000, 10_000):
            time_survival(Path(temporary), patients)
        time_bags(Path(temporary), "models:/m1000/1")
