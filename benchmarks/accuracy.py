"""Cross-validated AUROC on TCGA lung subtype, and the same with labels shuffled across patients.

python -m benchmarks.accuracy [--models amil ctmil mean] [--shuffles 5]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import DATA, HISTOFLOW, measure

TABLE = DATA / "tcga/lung_subtype.csv"


def crossval(table: Path, model: str, folder: Path, label: str) -> float:
    options = "--features", DATA / "tcga/bags", "--target", "subtype", "--model", model, "--json"
    run = measure(*HISTOFLOW, "crossval", table, *options, cwd=folder)
    metrics = json.loads(run.output)["metrics"]
    value, low, high = (metrics[f"auroc_fold_mean{suffix}"] for suffix in ("", "_ci_low", "_ci_high"))
    print(f"{label}: mean fold AUROC {value:.3f} ({low:.3f} to {high:.3f}) in {run.seconds:.0f} s", flush=True)
    return value


def shuffled(seed: int, path: Path) -> Path:
    table = pd.read_csv(TABLE, dtype=str)
    labels = table.groupby("patient_id")["subtype"].first()
    labels[:] = np.random.default_rng(seed).permutation(labels.to_numpy())
    table.assign(subtype=table["patient_id"].map(labels)).to_csv(path, index=False)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=["mean", "amil", "ctmil"])
    parser.add_argument("--shuffles", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for model in arguments.models:
            crossval(TABLE, model, folder, model)
        tables = (shuffled(seed, folder / "shuffled.csv") for seed in range(arguments.shuffles))
        if values := [crossval(table, "amil", folder, "amil, shuffled") for table in tables]:
            print(f"mean over {len(values)} shuffles: {np.mean(values):.3f}")


if __name__ == "__main__":
    main()
