"""Holding a version's held-out answers against a policy. Each gate gives its figure, whether it passes or not."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from histoflow.cohorts.labels import label_key
from histoflow.cohorts.sheets import column_key
from histoflow.errors import listed
from histoflow.inference.held_out import CASE, HeldOut, pooled, subgroups
from histoflow.inference.policy import CalibrationLimit, Gates, Main, NonInferiority, WorstSubgroup
from histoflow.inference.predictions import Predictions
from histoflow.intervals import shown
from histoflow.stats.bootstrap import Estimate, estimate
from histoflow.stats.luck import ece_by_luck, shuffled_p
from histoflow.stats.metrics import probability_metrics
from histoflow.stats.paired import paired_bootstrap


class Verdict(NamedTuple):
    gate: str
    result: str
    """passed, failed, or listed for a figure that decides nothing."""
    figure: str
    needs: str = ""

    @classmethod
    def of(cls, gate: str, passed: object, figure: str, needs: str) -> "Verdict":
        return cls(gate, "passed" if passed else "failed", figure, needs)


class Incumbent(NamedTuple):
    version: int
    records: Sequence[HeldOut]


def judge(gates: Gates, records: Sequence[HeldOut], incumbent: Incumbent | None) -> list[Verdict]:
    """The scores are of all held-out patients together, so no good evaluation can be picked from among bad ones."""
    if not (evidence := gates.evidence):
        return []
    needs = f"{evidence.least_patients} or more, from {' or '.join(evidence.counts)}"
    counted = [record for record in records if record.kind in evidence.counts]
    if not counted:
        return [Verdict.of("held-out patients", False, "none; score it with `histoflow evaluate`", needs)]
    verdicts, targets = [], pooled(counted)
    for own in targets:
        figure = f"{own.patient_count}, from {listed(dict.fromkeys(record.title for record in counted), 3)}"
        found = [Verdict.of("held-out patients", own.patient_count >= evidence.least_patients, figure, needs)]
        found += _scored(gates, own, incumbent) if own.patient_count else []
        verdicts += [v._replace(gate=f"{own.target.name}: {v.gate}") if len(targets) > 1 else v for v in found]
    if gates.non_inferiority and incumbent and incumbent.records:
        names = {column_key(own.target.name) for own in targets}
        if dropped := [each.name for each in incumbent.records[0].targets if column_key(each.name) not in names]:
            figure = f"version {incumbent.version} predicts {listed(dropped)}, and this one does not"
            verdicts.append(Verdict.of("same targets", False, figure, "the targets of the version in place"))
    return verdicts


def _scored(gates: Gates, own: Predictions, incumbent: Incumbent | None) -> Iterator[Verdict]:
    scores = own.scores()
    yield from _lower_bounds(cast(Mapping[str, float], gates.lower_bounds), scores, own.main_metric)
    if gates.most_p_by_chance:
        yield _chance(gates.most_p_by_chance, own, scores[own.main_metric])
    if gates.non_inferiority and incumbent:
        yield _non_inferiority(gates.non_inferiority, own, incumbent)
    if gates.calibration and own.classes:
        yield _calibration(gates.calibration, own, scores)
    if gates.worst_subgroup:
        yield from _subgroups(gates.worst_subgroup, own, scores[own.main_metric])


def _lower_bounds(floors: Mapping[str, float], scores: Mapping[str, Estimate], main: str) -> Iterator[Verdict]:
    if floors and not floors.keys() & scores.keys():
        yield Verdict.of("lower bound", False, f"this target is scored by {main}", f"a floor for {main} in the policy")
    for name in (name for name in floors if name in scores):
        low = scores[name].low
        passed = low is not None and low > floors[name]
        yield Verdict.of(name, passed, shown(scores[name]), f"lower bound above {floors[name]:g}")


def _chance(most: float, own: Predictions, score: Estimate) -> Verdict:
    gate, needs = "better than shuffled labels", f"p at most {most:g}"
    if score.value is None:
        return Verdict.of(gate, False, "undefined", needs)
    weights = np.ones((1, len(own.patient_ids)))
    p = shuffled_p(lambda order: own.main_values(weights, order)[0], len(own.patient_ids))
    return Verdict.of(gate, p <= most, f"p = {p:.3f}", needs)


def _non_inferiority(rule: NonInferiority, own: Predictions, incumbent: Incumbent) -> Verdict:
    gate = f"no worse than version {incumbent.version}"
    same = (each for each in pooled(incumbent.records) if column_key(each.target.name) == column_key(own.target.name))
    if (other := next(same, None)) is None and incumbent.records:
        return Verdict(gate, "listed", "it does not predict this target")
    theirs = {key: place for place, key in enumerate(_keys(other))} if other else {}
    places = {place: theirs[key] for place, key in enumerate(_keys(own)) if key in theirs}
    ours = own.subset(list(places))
    if other is None or ours.patient_count < min(rule.least_patients, own.patient_count):
        figure = f"{ours.patient_count} patients are held out from both; `evaluate` both on one new cohort"
        return Verdict.of(gate, False, figure, f"{rule.least_patients} shared patients, or all of this version's")
    difference, _ = paired_bootstrap(ours.main_resampled(), other.subset(list(places.values())).main_resampled())
    passed = difference.low is not None and difference.low > -rule.margin and cast(float, difference.high) >= 0
    figure = f"{own.main_metric} differs by {shown(difference)} on {ours.patient_count} patients"
    return Verdict.of(gate, passed, figure, f"lower bound above -{rule.margin:g}, upper bound not below 0")


def _keys(own: Predictions) -> list[tuple[object, object]]:
    """Two cohorts may both number their patients from 1, so the slides and the label must match as well."""
    labels = [label_key(label) if isinstance(label, str) else label for label in own.labels or ()]
    return list(zip(own.details[CASE], labels, strict=True))


def _calibration(limit: CalibrationLimit, own: Predictions, scores: Mapping[str, Estimate]) -> Verdict:
    luck = ece_by_luck(own.truth, own.probabilities)
    needs = f"at most {max(limit.most_ece, luck):.3g}" + ", which luck gives on so few" * (luck > limit.most_ece)
    passed, figure = cast(float, scores["ece"].value) <= max(limit.most_ece, luck), f"ece {shown(scores['ece'])}"
    if limit.unless_informative and not passed:
        shares = np.bincount(own.truth, minlength=len(own.classes)) / len(own.truth)
        blind = probability_metrics(own.truth, np.tile(shares, (len(own.truth), 1)), np.ones((1, len(own.truth))))
        passed, figure = scores["brier"].value < blind["brier"][0], f"{figure}, brier {scores['brier'].value:.3f}"
        needs += f"; or brier under {blind['brier'][0]:.3f}"
    return Verdict.of("calibration", passed, figure, needs)


def _subgroups(rule: WorstSubgroup, own: Predictions, whole: Estimate) -> Iterator[Verdict]:
    """One fails at or under the floor, or if it is clearly worse than the whole and not clearly over the floor."""
    floor, small, undefined, judged = rule.floors[cast(Main, own.main_metric)], [], [], []
    for name, part in subgroups(own):
        if np.isnan(part.main_values(np.ones((1, len(part.patient_ids))))[0]):
            undefined.append(name)
        elif part.patient_count < rule.least_patients:
            small.append(name)
        else:
            value, low, high = score = cast(tuple[float, float, float], estimate(part.main_resampled()))
            passed = value > floor and (low > floor or high >= cast(float, whole.value))
            figure = f"{name}: {own.main_metric} {shown(score)} on {part.patient_count} patients"
            judged.append((passed, value, figure))
    for place, (passed, _, figure) in enumerate(sorted(judged)):
        if place == 0 or not passed:
            needs = f"above {floor:g}; its lower bound too, if clearly under the whole"
            yield Verdict.of("worst subgroup", passed, figure, needs)
    for why, names in ((f"{own.main_metric} undefined", undefined), (f"under {rule.least_patients} patients", small)):
        if names:
            yield Verdict(f"subgroups with {why}", "listed", f"{len(names)}: {listed(names)}")
