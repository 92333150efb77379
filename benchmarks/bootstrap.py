"""Bootstrap intervals beside a scikit-learn loop over the same draws, on synthetic scores.

python -m benchmarks.bootstrap
"""

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from benchmarks.common import alternating, seconds
from histoflow.stats.bootstrap import draw_weights, resample
from histoflow.stats.metrics import macro_auroc


def compare(patients: int, classes: int) -> None:
    truth = np.arange(patients) % classes
    scores = softmax(np.random.default_rng(0).normal(size=(patients, classes)) + np.eye(classes)[truth], axis=1)
    weights = np.concatenate(list(draw_weights(patients, 0))).astype(int)
    draws, found = [np.repeat(np.arange(patients), row) for row in weights], {}
    plain = scores[:, 1] if classes == 2 else scores

    def ours() -> None:
        found["ours"] = resample(lambda weights: {"auroc": macro_auroc(truth, scores, weights)}, patients)["auroc"][1:]

    def theirs() -> None:
        found["theirs"] = [roc_auc_score(truth[rows], plain[rows], multi_class="ovr") for rows in draws]

    print(f"1,000 draws of AUROC, {patients:,} patients, {classes} classes")
    times = alternating({"histoflow": lambda: seconds(ours), "scikit-learn": lambda: seconds(theirs)}, 3, "s")
    difference = np.abs(found["ours"] - found["theirs"]).max()
    print(f"  {times['scikit-learn'] / times['histoflow']:.0f}x; the values differ by at most {difference:.1g}")


if __name__ == "__main__":
    for size in ((172, 2), (862, 2), (1050, 6), (10_000, 2)):
        compare(*size)
