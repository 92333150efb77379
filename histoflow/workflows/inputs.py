"""Reading and checking a cohort before any long work starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histoflow.cohorts.bagset import CACHE_BYTES, BagSet
from histoflow.cohorts.cohort import Cohort, Patient, join_cohort, slides_of
from histoflow.cohorts.labels import order_classes
from histoflow.cohorts.sheets import column_key
from histoflow.cohorts.splits import class_counts
from histoflow.cohorts.tables import read_table
from histoflow.errors import HistoflowError, listed
from histoflow.features.folder import bag_files
from histoflow.files import digest_of
from histoflow.progress import say

MOST_CLASSES = 100
_OUTPUT_TABLES = ("predictions.csv", "split.csv", "folds.csv", "subgroups.csv")
_RESERVED_COLUMNS = ("slide_id", "patient_id", "split", "fold", "model_id")


@dataclass(frozen=True)
class Labelled:
    """Patients who have a label and a bag in every folder."""

    cohort: Cohort
    target: str
    folders: dict[Path, dict[str, Path]]

    def load_bags(self, patients: Sequence[Patient], cache_bytes: int = CACHE_BYTES) -> dict[Path, BagSet]:
        slides = slides_of(patients)
        bags = {
            folder: BagSet(files, slides, cache_bytes // len(self.folders)) for folder, files in self.folders.items()
        }
        for each in bags.values():
            each.refuse_copies(patients)
        return bags

    def classes(self, positive: str | None) -> list[str]:
        patients, path = self.cohort.patients, self.cohort.table.path
        labels = {str(patient.label) for patient in patients}
        if len(labels) < 2:
            raise HistoflowError(f"{path}: '{self.target}' has one class ({class_counts(patients)}); two are needed")
        if len(labels) > MOST_CLASSES:
            raise HistoflowError(
                f"{path}: '{self.target}' has {len(labels)} values; the limit is {MOST_CLASSES} classes"
            )
        return order_classes(labels, positive)


def read_labelled(table: Path, folders: Sequence[Path], target: str) -> Labelled:
    if column_key(target) in map(column_key, _RESERVED_COLUMNS):
        raise HistoflowError(f"'{target}' has its own meaning in a table and cannot be the target")
    files = {folder.absolute(): bag_files(folder) for folder in folders}
    available = list(files.values())
    cohort = join_cohort(read_table(table, available[0]), target, available, folders)
    return Labelled(cohort.labelled(target), target, files)


def cohort_digest(patients: Sequence[Patient], bags: Sequence[BagSet]) -> str:
    """Changes with any patient, label or feature value, and not with the order of rows."""
    return digest_of([(p.id, p.label, [[each.digests[s] for s in p.slide_ids] for each in bags]) for p in patients])


def report_exclusions(excluded: Mapping[str, Sequence[str]]) -> dict[str, int]:
    for reason, ids in excluded.items():
        say(f"Left out, {reason}: {len(ids):,} ({listed(ids, 3)})")
    return {reason: len(ids) for reason, ids in excluded.items()}


def check_out_folder(out: Path | None, table: Path) -> None:
    """Before training, so that hours of it do not end in a folder that cannot be written."""
    if out is None:
        return
    if table.resolve() in [(out / name).resolve() for name in _OUTPUT_TABLES]:
        raise HistoflowError(f"--out {out} would overwrite the table {table}; choose another folder")
    existing = next(folder for folder in (out.absolute(), *out.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise HistoflowError(f"--out {out}: {existing} is not a folder that can be written to")
