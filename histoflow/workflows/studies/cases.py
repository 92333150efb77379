"""Which patients a study trains on, tests on and leaves out."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histoflow.cohorts.cohort import Cohort, Patient, join_cohort
from histoflow.cohorts.labels import label_key
from histoflow.cohorts.splits import split_cohort
from histoflow.cohorts.tables import Table
from histoflow.errors import HistoflowError, listed
from histoflow.inference.predictions import class_numbers
from histoflow.reports.files import write_csv
from histoflow.workflows.inputs import Labelled, cohort_digest
from histoflow.workflows.studies.plan import Plan

DEVELOPMENT = "development"
HELD_OUT = "internal test"


@dataclass(frozen=True)
class Flow:
    """One cohort's way from the table to the analysis."""

    name: str
    listed: int
    excluded: dict[str, list[str]]
    parts: dict[str, list[Patient]]

    def class_counts(self, part: str) -> dict[str, int]:
        return dict(sorted(Counter(str(patient.label) for patient in self.parts[part]).items()))


@dataclass(frozen=True)
class StudyCases:
    classes: list[str]
    flows: list[Flow]
    """Development first."""
    unassigned: dict[str, list[str]]
    split_given: bool
    digest: str


def cohort_members(plan: Plan, table: Table) -> dict[str, set[str]]:
    """Patient IDs by cohort, development first."""
    if not plan.development:
        names = set(table.groups(plan.cohort_column).values()) if table.sheet.has(plan.cohort_column) else set()
        if len(names) > 1:
            raise HistoflowError(
                f"{table.path}: say with --development which cohort to train on: {listed(sorted(names))}"
            )
        return {DEVELOPMENT: set(filter(None, table.patient_ids))}
    cohorts, chosen = table.groups(plan.cohort_column), set(map(label_key, plan.development))
    if chosen - set(map(label_key, cohorts.values())):
        there = listed(sorted(set(cohorts.values())))
        raise HistoflowError(
            f"{table.path}: --development {listed(plan.development)}: '{plan.cohort_column}' has {there}"
        )
    members: dict[str, set[str]] = {DEVELOPMENT: set()}
    for patient, name in sorted(cohorts.items(), key=lambda item: item[1]):
        external = f"{name} (external)" if name in (DEVELOPMENT, HELD_OUT) else name
        members.setdefault(DEVELOPMENT if label_key(name) in chosen else external, set()).add(patient)
    return members


def check_before_extraction(plan: Plan, table: Table, slides: Collection[str]) -> None:
    """The faults in a table that would otherwise show only after days of extraction."""
    members = cohort_members(plan, table)
    cohort = join_cohort(table, plan.target, [slides], plan.slides).labelled(plan.target)
    development = cohort.restricted_to(members[DEVELOPMENT])
    _classes(plan, cohort, development)
    split_cohort(development, plan.seed)


def sort_cases(plan: Plan, data: Labelled, failures: Mapping[str, str]) -> StudyCases:
    table, patients = data.cohort.table, data.cohort.patients
    bags = list(data.load_bags(patients, cache_bytes=0).values())
    tiles = {p.id: min(sum(each.tile_counts[slide] for slide in p.slide_ids) for each in bags) for p in patients}
    members, slides, labels = cohort_members(plan, table), table.slides_by_patient(), table.labels(plan.target)
    flows = []
    for name, ids in members.items():
        reasons = {patient: _why_unusable(patient, slides, labels, failures) for patient in ids - tiles.keys()}
        if name == DEVELOPMENT:
            reasons |= {
                i: f"fewer than {plan.min_tiles} tiles" for i in ids & tiles.keys() if tiles[i] < plan.min_tiles
            }
        cohort = data.cohort.restricted_to(ids - reasons.keys())
        parts = {"test": cohort.patients}
        if name == DEVELOPMENT:
            classes = _classes(plan, data.cohort, cohort)
            placed, split = split_cohort(cohort, plan.seed)
            reasons |= dict.fromkeys(placed.excluded.get("patients with no split", []), "no value in 'split'")
            parts = split.parts()
        excluded = {
            reason: sorted(i for i in reasons if reasons[i] == reason) for reason in sorted(set(reasons.values()))
        }
        flows.append(Flow(name, len(ids), excluded, parts))
    if not any(flow.parts["test"] for flow in flows):
        raise HistoflowError(f"{table.path}: there are no test patients and no external cohort to report on")
    unassigned = {
        "patients with no cohort": sorted(set(filter(None, slides)).difference(*members.values())),
        "slides in the table with no bag": data.cohort.excluded.get("rows with no file", []),
    }
    return StudyCases(
        classes,
        flows,
        {reason: ids for reason, ids in unassigned.items() if ids},
        bool(table.splits()),
        cohort_digest(patients, bags),
    )


def write_cohort(flow: Flow, target: str, path: Path) -> Path:
    """As a table that `train` or `evaluate` takes."""
    rows = [
        {"slide_id": slide, "patient_id": patient.id, target: patient.label, "split": part}
        for part, patients in flow.parts.items()
        for patient in patients
        for slide in patient.slide_ids
    ]
    write_csv(path, rows)
    return path


def _classes(plan: Plan, everyone: Cohort, development: Cohort) -> list[str]:
    if not development.patients:
        raise HistoflowError(f"{everyone.table.path}: no patient is left to train on; min_tiles is {plan.min_tiles}")
    classes = Labelled(development, plan.target, {}).classes(plan.positive)
    class_numbers([patient.label for patient in everyone.patients], classes, f"{everyone.table.path}: '{plan.target}'")
    return classes


def _why_unusable(
    patient: str, slides: Mapping[str, Sequence[str]], labels: Mapping[str, str], failures: Mapping[str, str]
) -> str:
    if patient not in labels:
        return "no label"
    return "no slide gave tiles" if any(slide in failures for slide in slides[patient]) else "no slide or bag found"
