"""Five-fold gated ABMIL on TCGA lung subtype beside torchmil, each as a whole process. Each repeat has its own seed.

python -m benchmarks.training [--repeats 3]
"""

import argparse
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.common import DATA, HISTOFLOW, alternating, measure, peer

TABLE, BAGS = DATA / "tcga/lung_subtype.csv", DATA / "tcga/bags"
BATCH_SIZES = (4, 8, 16)


def main(repeats: int, folder: Path) -> None:
    aurocs = defaultdict(list)

    def ours() -> float:
        options = "--features", BAGS, "--target", "subtype", "--model", "abmil", "--json"
        run = measure(*HISTOFLOW, "crossval", TABLE, *options, "--seed", len(aurocs["histoflow"]), cwd=folder)
        aurocs["histoflow"].append(json.loads(run.output)["metrics"]["auroc_fold_mean"])
        return run.seconds

    def theirs(batch_size: int) -> float:
        own = aurocs[f"torchmil, batch {batch_size}"]
        run, found = peer("torchmil", TABLE, BAGS, "subtype", batch_size, len(own))
        own.append(found["auroc"])
        return run.seconds

    tried = {size: theirs(size) for size in BATCH_SIZES}
    print("gated ABMIL\n  torchmil by batch size, once each:", {size: round(time) for size, time in tried.items()})
    best = min(tried, key=tried.get)
    aurocs[f"torchmil, batch {best}"].clear()  # both start from seed 0
    times = alternating({"histoflow": ours, f"torchmil, batch {best}": partial(theirs, best)}, repeats, "s")
    print(f"  histoflow is {times[f'torchmil, batch {best}'] / times['histoflow']:.2f}x as fast")
    for name, values in aurocs.items():
        print(f"  {name}: mean fold AUROC {fmean(values):.4f}; by seed", *(f"{value:.4f}" for value in values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args().repeats, Path(temporary))
