"""Sorting the files given to `predict` into patients."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from histoflow.cohorts.cohort import join_cohort
from histoflow.cohorts.tables import Table, read_table
from histoflow.errors import HistoflowError
from histoflow.features.bags import BAG_SUFFIXES
from histoflow.slides.finding import SLIDE_SUFFIXES, find_files, slide_id_of


@dataclass(frozen=True)
class Cases:
    patients: dict[str, tuple[str, ...]]
    """Slide IDs by patient."""
    files: dict[str, list[Path]]
    """By slide ID: the slide, or a bag for each backbone."""
    table: Table | None
    mpps: dict[str, float]
    excluded: dict[str, list[str]]


def find_cases(paths: Sequence[Path], table_path: Path | None) -> Cases:
    files: dict[str, list[Path]] = {}
    for file in find_files(paths, SLIDE_SUFFIXES | BAG_SUFFIXES):
        files.setdefault(slide_id_of(file), []).append(file)
    for slide_id, same in files.items():
        if len(slides := [file for file in same if not is_bag(file)]) > 1:
            raise HistoflowError(f"{slides[0]} and {slides[1]} have the same slide ID, '{slide_id}': rename one")
    if table_path is None:
        return Cases({slide: (slide,) for slide in files}, files, None, {}, {})
    table = read_table(table_path, files)
    cohort = join_cohort(table, None, [files], paths)
    return Cases(
        {patient.id: patient.slide_ids for patient in cohort.patients}, files, table, table.mpps(), cohort.excluded
    )


def is_bag(file: Path) -> bool:
    return file.suffix.lower() in BAG_SUFFIXES
