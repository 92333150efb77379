"""Slides that were named on the command line, joined to their table."""

from dataclasses import dataclass
from pathlib import Path

from histoflow.cohorts.cohort import join_cohort
from histoflow.cohorts.tables import Table, read_table
from histoflow.slides.finding import find_slides


@dataclass(frozen=True)
class SlideBatch:
    files: dict[str, Path]
    """By slide ID. With a table, those that it lists."""
    patients: dict[str, tuple[str, ...]]
    table: Table | None
    mpps: dict[str, float]
    excluded: dict[str, list[str]]

    @classmethod
    def read(cls, paths: list[Path], table_path: Path | None) -> "SlideBatch":
        files = find_slides(paths)
        if table_path is None:
            return cls(files, {slide: (slide,) for slide in files}, None, {}, {})
        cohort = join_cohort(read_table(table_path, files), [files], paths)
        patients = {patient.id: patient.slide_ids for patient in cohort.patients}
        listed = {slide: files[slide] for slides in patients.values() for slide in slides}
        return cls(listed, patients, cohort.table, cohort.table.mpps(), cohort.excluded)
