"""The default model on each TCGA cohort's own folds, beside the better of two baselines for those folds.

python -m benchmarks.default_model [--model committee]
"""

import argparse
import contextlib
import statistics
import tempfile

import histoflow
from benchmarks.common import DATA

# The better of a linear model of the mean tile and torchmil's ABMIL, as given with the test data.
COHORTS = [
    ("lung_subtype", {"target": "subtype"}, 0.945),
    ("luad_lnm", {"target": "lnm"}, 0.668),
    ("origin", {"target": "origin"}, 0.989),
    ("origin", {"target": "nature"}, 0.989),
    ("stad_survival", {"time": "os_days", "event": "os_event"}, 0.580),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="committee")
    model, savings = parser.parse_args().model, []
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        for table, question, baseline in COHORTS:
            result = histoflow.crossval(
                DATA / f"tcga/{table}.csv", features=DATA / "tcga/bags", model=model, **question
            )
            metrics, name = result["metrics"], "c_index" if "time" in question else "auroc"
            value, low, high = (metrics[f"{name}_fold_mean{end}"] for end in ("", "_ci_low", "_ci_high"))
            savings.append(1 - (1 - value) / (1 - baseline))
            sets = f"; sets cover {metrics['set_coverage']:.1%}, ece {metrics['ece']:.3f}" if "ece" in metrics else ""
            score = f"{value:.4f} ({low:.3f} to {high:.3f}) against {baseline}, {savings[-1]:.1%} less error"
            print(f"{table}, {next(iter(question.values()))}: {score}{sets}", flush=True)
    print(f"on average {statistics.mean(savings):.1%} less error")
