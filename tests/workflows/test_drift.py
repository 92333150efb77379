from pathlib import Path

import numpy as np
import pytest
from helpers import data, make_cohort, read_rows, write_h5, write_rows
from scipy.stats import energy_distance, permutation_test

import histoflow
from histoflow.stats.two_samples import energy_p


def test_the_energy_test_agrees_with_scipy_and_keeps_its_level():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(30, 1)), rng.normal(0.4, size=(20, 1))
    theirs = permutation_test((first[:, 0], second[:, 0]), energy_distance, alternative="greater", rng=0).pvalue
    assert energy_p(first, second) == pytest.approx(theirs, abs=0.03)
    alike = [energy_p(rng.normal(size=(30, 8)), rng.normal(size=(6, 8))) for _ in range(100)]
    assert 0.02 <= np.mean(np.array(alike) <= 0.1) <= 0.18


@pytest.mark.slow
def test_held_out_lung_patients_show_no_drift_and_stomach_patients_do(client):
    bags = data("tcga/bags")
    histoflow.train(data("tcga/lung_subtype.csv"), features=bags, target="subtype", model="mean", name="m", out="o")
    held_out = write_rows(Path("held.csv"), [row for row in read_rows("o/split.csv") if row["split"] == "test"])
    same = histoflow.drift("models:/m/1", bags, table=held_out, out="p.csv")
    assert (same["drifted"], len(read_rows("p.csv"))) == (False, same["patients"])
    assert same["metrics"]["ood_rate_ci_low"] <= 0.05
    other = histoflow.drift("models:/m/1", bags, table=data("tcga/stad_survival.csv"))
    assert [row["drifted"] for row in other["drift"] if row["of"] == "features"] == [True]


def test_smaller_bags_are_drift_and_a_bad_bag_is_reported(client, tmp_path, refusal):
    table, bags = make_cohort(tmp_path)
    uri = histoflow.train(table, features=bags, target="label", set="max_epochs=1")["model_uri"]
    assert "needs 5 patients" in refusal(histoflow.drift, uri, bags / "p001-0.h5")
    for number in range(20):
        write_h5(tmp_path / f"new/{number}.h5", features=np.random.default_rng(number).normal(size=(1, 12)))
    write_h5(tmp_path / "new/wide.h5", features=np.ones((1, 13)))
    with pytest.raises(histoflow.PartialFailureError, match=r"wide\.h5") as caught:
        histoflow.drift(uri, "new")
    assert (caught.value.result["patients"], caught.value.result["drift"][1]["drifted"]) == (20, True)
