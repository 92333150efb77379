"""`--help`, and `predict` on one synthetic bag, beside the time to import torch and mlflow.

python -m benchmarks.start_up
"""

import contextlib
import sys
import tempfile
from pathlib import Path

import histoflow
from benchmarks.common import HISTOFLOW, alternating, measure, synthetic_cohort

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        table, bags = synthetic_cohort(Path("cohort"), 40, 2000, 1024)
        histoflow.train(table, features=bags, target="label", set="max_epochs=1", name="m")
        commands = {
            "imports": (sys.executable, "-c", "import torch, mlflow"),
            "--help": (*HISTOFLOW, "--help"),
            "predict": (*HISTOFLOW, "predict", "models:/m/1", next(bags.iterdir()), "--out", "p.csv"),
        }
        print("start-up")
        times = alternating({name: lambda c=words: measure(*c).seconds for name, words in commands.items()}, 5, "s")
    print(
        " ", ", ".join(f"{name} is {times[name] / times['imports']:.2f}x the imports" for name in ("--help", "predict"))
    )
