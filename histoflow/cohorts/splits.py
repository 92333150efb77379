"""Splits and folds, always of whole patients."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from histoflow.cohorts.cohort import Cohort, Patient
from histoflow.cohorts.labels import order_classes
from histoflow.errors import HistoflowError, listed

DEFAULT_FOLDS = 5
TEST_SHARE = 0.2
VALIDATION_SHARE = 1 / 8
"""Of the patients left after the test set, which makes 70:10:20."""


@dataclass(frozen=True)
class Split:
    train: list[Patient]
    val: list[Patient]
    test: list[Patient]

    def parts(self) -> dict[str, list[Patient]]:
        return {"train": self.train, "val": self.val, "test": self.test}


def split_cohort(cohort: Cohort, seed: int) -> tuple[Cohort, Split]:
    """By the table's `split` column, or else drawn."""
    parts = cohort.table.splits()
    if parts:
        cohort = cohort.restricted_to(parts, "patients with no split")
    with _naming(cohort):
        return cohort, given_split(cohort.patients, parts, seed) if parts else draw_split(cohort.patients, seed)


def fold_cohort(cohort: Cohort, count: int | None, seed: int) -> tuple[Cohort, dict[str, Split]]:
    """By the table's `fold` column, unless it has none or `count` asks for new folds."""
    folds = None if count else cohort.table.folds()
    if folds:
        cohort = cohort.restricted_to(folds, "patients with no fold")
    with _naming(cohort):
        folds = folds or draw_folds(cohort.patients, count or DEFAULT_FOLDS, seed)
        return cohort, fold_splits(cohort.patients, folds, seed)


def draw_split(patients: Sequence[Patient], seed: int) -> Split:
    _require_each_class(patients, 3, "to split into train, val and test")
    rest, test = _hold_out(patients, TEST_SHARE, seed)
    return _with_validation(rest, test, seed)


def given_split(patients: Sequence[Patient], parts: Mapping[str, str], seed: int) -> Split:
    """The table's split. If it has no validation patients, they are drawn from its training ones."""
    train, val, test = ([p for p in patients if parts[p.id] == part] for part in ("train", "val", "test"))
    if missing := {p.label for p in patients} - {p.label for p in train}:
        raise HistoflowError(f"the train split has no patient of class {listed(sorted(map(str, missing)))}")
    if len({patient.label for patient in train}) < 2:
        raise HistoflowError(f"the train split has one class ({class_counts(train)}); two are needed")
    if not val:
        return _with_validation(train, test, seed)
    if len({patient.label for patient in val}) < 2:
        raise HistoflowError(f"the val split has one class ({class_counts(val)}), and early stopping needs two")
    return Split(train, val, test)


def draw_folds(patients: Sequence[Patient], count: int, seed: int) -> dict[str, str]:
    """Deal each class out in turn, so that folds differ by at most one patient, in all and in each class."""
    _require_each_class(patients, count, f"for {count} folds")
    dealt = [patient for members in _shuffled_classes(patients, seed) for patient in members]
    return {patient.id: str(place % count) for place, patient in enumerate(dealt)}


def fold_splits(patients: Sequence[Patient], folds: Mapping[str, str], seed: int) -> dict[str, Split]:
    names = order_classes(folds[patient.id] for patient in patients)
    if len(names) < 2:
        raise HistoflowError("cross-validation needs at least two folds")
    _require_each_class(patients, len(names), f"for {len(names)} folds")
    return {
        name: given_split(patients, {p.id: "test" if folds[p.id] == name else "train" for p in patients}, seed)
        for name in names
    }


def class_counts(patients: Iterable[Patient]) -> str:
    counts = Counter(str(patient.label) for patient in patients)
    return listed((f"{label}: {count}" for label, count in sorted(counts.items(), key=lambda item: item[::-1])), 8)


@contextmanager
def _naming(cohort: Cohort) -> Iterator[None]:
    try:
        if not cohort.patients:
            raise HistoflowError("no patient with a label and a bag is given a split or fold")
        yield
    except HistoflowError as error:
        raise HistoflowError(f"{cohort.table.path}: {error}") from None


def _with_validation(patients: Sequence[Patient], test: list[Patient], seed: int) -> Split:
    _require_each_class(patients, 2, "outside the test set, to train and to validate")
    return Split(*_hold_out(patients, VALIDATION_SHARE, seed), test)


def _hold_out(patients: Sequence[Patient], share: float, seed: int) -> tuple[list[Patient], list[Patient]]:
    """Hold out this share of each class, and at least one of it."""
    held = {
        patient.id
        for members in _shuffled_classes(patients, seed)
        for patient in members[: max(1, round(share * len(members)))]
    }
    return [p for p in patients if p.id not in held], [p for p in patients if p.id in held]


def _shuffled_classes(patients: Sequence[Patient], seed: int) -> list[list[Patient]]:
    """Shuffled before they are grouped, so that renaming a class moves no one."""
    ordered = sorted(patients, key=lambda patient: patient.id)
    classes: dict[str | None, list[Patient]] = {}
    for place in np.random.default_rng(seed).permutation(len(ordered)):
        classes.setdefault(ordered[place].label, []).append(ordered[place])
    return list(classes.values())


def _require_each_class(patients: Sequence[Patient], least: int, purpose: str) -> None:
    if min(Counter(patient.label for patient in patients).values()) < least:
        raise HistoflowError(
            f"each class needs {least} patients {purpose}, but the counts are {class_counts(patients)}"
        )
