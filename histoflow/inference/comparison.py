"""Paired tests between models' predictions for the same patients."""

from collections.abc import Mapping, Sequence
from typing import Any

from histoflow.inference.predictions import Predictions
from histoflow.stats.bootstrap import estimate
from histoflow.stats.paired import delong, holm, paired_bootstrap


def compare_pairs(models: Mapping[str, Predictions], pairs: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """A row for each pair: first minus second. All models must list the same cases and classes in the same order."""
    resampled = {name: models[name].resampled() for name in {name for pair in pairs for name in pair}}
    rows = []
    for first, second in pairs:
        ids, truth = models[first].patient_ids, models[first].truth
        row: dict[str, Any] = {"first": first, "second": second, "patients": len(set(ids))}
        for side, name in (("first", first), ("second", second)):
            row |= _with_interval(f"auroc_{side}", estimate(resampled[name]["auroc"]))
        difference, p = paired_bootstrap(resampled[first]["auroc"], resampled[second]["auroc"])
        row |= _with_interval("difference", difference) | {"p_bootstrap": p}
        # DeLong's test takes cases for independent, which one slide's tiles are not.
        test = (
            delong(truth, models[first].probabilities, models[second].probabilities)
            if len(set(ids)) == len(ids)
            else None
        )
        row |= {"z_delong": test and test.z, "p_delong": test and test.p}
        difference, p = paired_bootstrap(resampled[first]["auprc"], resampled[second]["auprc"])
        rows.append(row | _with_interval("auprc_difference", difference) | {"auprc_p_bootstrap": p})
    for column in ("p_bootstrap", "p_delong", "auprc_p_bootstrap"):
        for row, adjusted in zip(rows, holm([row[column] for row in rows]), strict=True):
            row[f"{column}_holm"] = adjusted
    return rows


def _with_interval(name: str, values: Sequence[float | None]) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_ci_low", f"{name}_ci_high"), values, strict=True))
