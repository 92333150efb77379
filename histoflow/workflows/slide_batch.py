"""Files that were named on the command line, joined to their table."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Self, TypeVar

from histoflow.cohorts.cohort import join_cohort
from histoflow.cohorts.source import TableSource
from histoflow.cohorts.tables import Table, read_table
from histoflow.slides.finding import find_slides
from histoflow.slides.slide import scale_for

F = TypeVar("F")


@dataclass(frozen=True)
class Batch(Generic[F]):
    files: dict[str, F]
    """By slide ID. With a table, those that it lists."""
    patients: dict[str, tuple[str, ...]]
    """Slide IDs by patient."""
    table: Table | None
    mpps: dict[str, float]
    excluded: dict[str, list[str]]
    mpp_if_unstated: float | None

    @classmethod
    def joined(
        cls, files: dict[str, F], source: TableSource | Path | None, found_in: Sequence[Path], slide_mpp: float | None
    ) -> Self:
        if source is None:
            return cls(files, {slide: (slide,) for slide in files}, None, {}, {}, slide_mpp)
        cohort = join_cohort(read_table(source, files), [files], found_in)
        patients = {patient.id: patient.slide_ids for patient in cohort.patients}
        listed = {slide: files[slide] for slides in patients.values() for slide in slides}
        return cls(listed, patients, cohort.table, cohort.table.mpps(), cohort.excluded, slide_mpp)

    def scale(self, slide_id: str, image: Path) -> float | None:
        """The microns per pixel to open the slide with; None for its own."""
        return scale_for(image, self.mpps.get(slide_id), self.mpp_if_unstated)


class SlideBatch(Batch[Path]):
    @classmethod
    def read(cls, paths: list[Path], source: TableSource | None, slide_mpp: float | None) -> Self:
        return cls.joined(find_slides(paths), source, paths, slide_mpp)
