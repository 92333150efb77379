"""Drawing patients so that every class, or every range of a number, is represented."""

import warnings
from collections import Counter
from collections.abc import Sequence

import numpy as np

from histoflow.cohorts.cohort import Patient
from histoflow.cohorts.follow_up import FollowUp
from histoflow.cohorts.tables import Label

_MOST_RANGES = 5
_LEAST_IN_A_RANGE = 10


def strata(patients: Sequence[Patient]) -> list[str]:
    """By the first target. Patients who lack it are a stratum of their own."""
    numbers = np.sort([patient.label for patient in patients if isinstance(patient.label, float)])
    ranges = np.array_split(numbers, np.clip(len(numbers) // _LEAST_IN_A_RANGE, 1, _MOST_RANGES))
    edges = [each[0] for each in ranges[1:]]

    def stratum(label: Label | None) -> str:
        if isinstance(label, FollowUp):
            return "event" if label.event else "censored"
        return str(np.searchsorted(edges, label, "right")) if isinstance(label, float) else label or ""

    return [stratum(patient.label) for patient in patients]


def shuffled_strata(patients: Sequence[Patient], seed: int) -> list[list[Patient]]:
    """Shuffled before they are grouped, so that renaming a class moves no one."""
    ordered = sorted(patients, key=lambda patient: patient.id)
    names = strata(ordered)
    members: dict[str, list[Patient]] = {}
    for place in np.random.default_rng(seed).permutation(len(ordered)):
        members.setdefault(names[place], []).append(ordered[place])
    return list(members.values())


def dealt_folds(patients: Sequence[Patient], count: int, seed: int) -> list[set[str]]:
    """Deal each stratum out in turn, so that folds differ by at most one patient, in all and in each stratum."""
    dealt = [patient.id for members in shuffled_strata(patients, seed) for patient in members]
    return [set(dealt[fold::count]) for fold in range(count)]


def grouped_folds(patients: Sequence[Patient], count: int, seed: int) -> list[set[str]]:
    """Up to `count` folds of whole groups, as alike in their strata as the groups allow."""
    from sklearn.model_selection import StratifiedGroupKFold

    ordered = sorted(patients, key=lambda patient: patient.id)
    names, groups = strata(ordered), [patient.group for patient in ordered]
    count = min(count, len(set(groups)), max(Counter(names).values()))
    if count < 2:
        return []
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a stratum smaller than `count`
        splits = list(StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(ordered, names, groups))
    return [{ordered[place].id for place in held} for _, held in splits if len(held)]
