"""How often intervals cover the true AUROC, and how often equal models are called different, in simulation.

python -m benchmarks.coverage
"""

from functools import partial

import numpy as np
from scipy.stats import norm

from histoflow.stats.bootstrap import estimate, resample
from histoflow.stats.metrics import ranking_metrics
from histoflow.stats.paired import delong, paired_bootstrap

SIMULATIONS = 2000
OUTCOMES = "bootstrap interval covers", "DeLong interval covers", "bootstrap calls different", "DeLong calls different"


def simulate(patients: int, true_auroc: float, seed: int) -> list[bool]:
    """Two equally good models whose scores share half their noise; two in five patients are positive."""
    rng, positive = np.random.default_rng([patients, seed]), np.arange(patients) < 0.4 * patients
    shared = rng.normal(size=patients) + 2 * norm.ppf(true_auroc) * positive
    scores = [shared + rng.normal(size=patients) for _ in range(2)]
    draws = [resample(partial(ranking_metrics, positive, each), patients, seed)["auroc"] for each in scores]
    columns = [np.stack([-each, each], axis=1) for each in scores]
    intervals = estimate(draws[0]), delong(positive.astype(int), columns[0])
    p_values = paired_bootstrap(*draws)[1], delong(positive.astype(int), *columns).p
    return [each.low <= true_auroc <= each.high for each in intervals] + [p is not None and p < 0.05 for p in p_values]


if __name__ == "__main__":
    for patients, true_auroc in ((200, 0.75), (80, 0.75), (30, 0.9)):
        shares = np.mean([simulate(patients, true_auroc, seed) for seed in range(SIMULATIONS)], axis=0)
        found = ", ".join(f"{name} {share:.1%}" for name, share in zip(OUTCOMES, shares, strict=True))
        print(f"{patients} patients, AUROC {true_auroc}: {found}", flush=True)
