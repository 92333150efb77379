"""Ten-fold accuracy of attention MIL on MUSK1 and Elephant, with the default settings.

python -m benchmarks.classic_mil [--models abmil amil] [--seeds 3]
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

import histoflow
from benchmarks.common import DATA


def as_bags(name: str) -> Path:
    instances = pd.read_csv(DATA / f"mil/{name}.csv", dtype={"bag_id": str}).rename(columns={"bag_id": "slide_id"})
    Path(name).mkdir()
    for bag, rows in instances.groupby("slide_id"):
        with h5py.File(f"{name}/{bag}.h5", "w") as file:
            file["features"] = rows.drop(columns=["slide_id", "label"]).to_numpy(np.float32)
    instances[["slide_id", "label"]].to_csv(f"{name}.csv", index=False)
    return Path(f"{name}.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["abmil", "amil"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("musk1", "elephant"):
            table = as_bags(name)
            for model in arguments.models:
                options = {"features": name, "target": "label", "model": model, "folds": 10}
                found = [
                    histoflow.crossval(table, seed=seed, **options)["metrics"]["accuracy"]
                    for seed in range(arguments.seeds)
                ]
                print(
                    f"{name}, {model}: accuracy {np.mean(found):.3f}, by seed {np.round(found, 3).tolist()}", flush=True
                )
