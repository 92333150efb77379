"""The user's table: which slides belong to which patient, with labels, splits and scales."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TypeVar
from unicodedata import normalize

from histoflow.cohorts.follow_up import FollowUp
from histoflow.cohorts.labels import is_missing, label_key, tidy_labels
from histoflow.cohorts.numbers import doubt_about, read_number
from histoflow.cohorts.sheets import Sheet, read_sheet
from histoflow.errors import HistoflowError, listed
from histoflow.features.bags import BAG_SUFFIXES
from histoflow.slides.finding import SLIDE_SUFFIXES

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
V = TypeVar("V")
Value = str | float
Label = Value | FollowUp


@dataclass(frozen=True)
class Table:
    sheet: Sheet
    slide_ids: list[str]
    patient_ids: list[str]
    """A slide is its own patient where there is no `patient_id` column."""

    @property
    def path(self) -> Path:
        return self.sheet.path

    def slides_by_patient(self) -> dict[str, list[str]]:
        """In ID order, so that the order of rows decides nothing."""
        slides: dict[str, set[str]] = defaultdict(set)
        for patient, slide in zip(self.patient_ids, self.slide_ids, strict=True):
            slides[patient].update([slide] if slide else [])
        return {patient: sorted(slides[patient]) for patient in sorted(slides)}

    def columns(self, words: str | Sequence[str]) -> list[str]:
        """The columns named, where a word that is not itself a column is a list with commas."""
        words = [words] if isinstance(words, str) else words
        names = [name for word in words for name in ([word] if self.sheet.has(word) else word.split(","))]
        return [name.strip() for name in names if name.strip()]

    def labels(self, column: str) -> dict[str, str]:
        """By patient; those with no value are left out."""
        return self._one_value_each(self.patient_ids, tidy_labels(self.sheet.column(column)), column, "patient")

    def numbers(self, column: str) -> dict[str, float]:
        return self._one_value_each(self.patient_ids, self._numbers(column), column, "patient")

    def means(self, column: str, weights: str | None = None) -> dict[str, float]:
        """For a number that is measured on each slide: a patient's mean over their slides."""
        shares = self._numbers(weights) if weights and self.sheet.has(weights) else [1.0] * len(self.slide_ids)
        self._one_value_each(
            self.slide_ids,
            values := self._numbers(column),
            column,
            "slide" if self.sheet.has("slide_id") else "patient",
        )
        found: dict[str, dict[str, tuple[float, float]]] = defaultdict(dict)
        for patient, slide, value, share in zip(self.patient_ids, self.slide_ids, values, shares, strict=True):
            if value is not None:
                found[patient][slide] = value, share or 1.0
        # One slide's value is passed on untouched, since multiplying and dividing could move it across a cut-point.
        return {
            patient: fmean(*zip(*own.values(), strict=True)) if len(own) > 1 else next(iter(own.values()))[0]
            for patient, own in found.items()
        }

    def groups(self, column: str) -> dict[str, str]:
        return self._one_value_each(self.patient_ids, self._group_names(column), column, "patient")

    def subgroups(self, column: str) -> dict[str, str]:
        """Like `groups`, but a patient whose slides differ, as in specimen type, gets all their values."""
        found: dict[str, set[str]] = defaultdict(set)
        for patient, name in zip(self.patient_ids, self._group_names(column), strict=True):
            found[patient].update([name] if name else [])
        return {patient: " + ".join(sorted(names)) for patient, names in found.items() if names}

    def splits(self) -> dict[str, str] | None:
        if not self.sheet.has("split"):
            return None
        cells = tidy_labels(self.sheet.column("split"))
        if unknown := sorted({cell for cell in cells if cell and label_key(cell) not in SPLIT_NAMES}):
            raise HistoflowError(f"{self.path}: 'split' must be train, val or test, not {listed(unknown)}")
        splits = [SPLIT_NAMES[label_key(cell)] if cell else None for cell in cells]
        return self._one_value_each(self.patient_ids, splits, "split", "patient")

    def folds(self) -> dict[str, str] | None:
        return self.labels("fold") if self.sheet.has("fold") else None

    def mpps(self) -> dict[str, float]:
        """Microns per pixel, by slide."""
        values = self._numbers("mpp", in_thousands=False) if self.sheet.has("mpp") else [None] * len(self.slide_ids)
        return self._one_value_each(self.slide_ids, values, "mpp", "slide")

    def _group_names(self, column: str) -> list[str | None]:
        """Only an empty cell is missing here: NA may be a site's code."""
        cells = self.sheet.column(column)
        return [label or cell or None for label, cell in zip(tidy_labels(cells), cells, strict=True)]

    def _numbers(self, column: str, *, in_thousands: bool = True) -> list[float | None]:
        cells = [None if is_missing(cell) or cell == "-" else cell for cell in self.sheet.column(column)]
        values = [read_number(cell) if cell else None for cell in cells]
        for (number, _), cell, value in zip(self.sheet.lines, cells, values, strict=True):
            if cell and value is None:
                raise HistoflowError(f"{self.path}: line {number}: {column} '{cell}' is not a number")
        others = (cell for _, row in self.sheet.lines for cell in row)
        if in_thousands and (doubt := doubt_about(filter(None, cells), others)):
            raise HistoflowError(f"{self.path}: '{column}' is ambiguous: {doubt}")
        return values

    def _one_value_each(self, ids: list[str], values: Sequence[V | None], column: str, unit: str) -> dict[str, V]:
        found: dict[str, V] = {}
        for name, value in zip(ids, values, strict=True):
            if name and value is not None and found.setdefault(name, value) != value:
                leak = ", which would leak test data into training" if column in ("split", "fold") else ""
                raise HistoflowError(f"{self.path}: {unit} {name} has '{column}' both {found[name]} and {value}{leak}")
        return found


def read_table(path: Path, known_slides: Collection[str] = ()) -> Table:
    """A slide ID may be written with its file's suffix, unless `known_slides` has an ID that ends that way."""
    sheet = read_sheet(path, ("slide_id", "patient_id"))
    if not sheet.lines:
        raise HistoflowError(f"{path}: there are no rows below the header")
    slide_cells = sheet.column("slide_id" if sheet.has("slide_id") else "patient_id")
    slides = [cell if cell in known_slides else without_suffix(cell) for cell in slide_cells]
    table = Table(sheet, slides, sheet.column("patient_id") if sheet.has("patient_id") else slides)
    check_identities(table)
    return table


def without_suffix(cell: str) -> str:
    stem, dot, suffix = cell.rpartition(".")
    return stem if stem and (dot + suffix).lower() in SLIDE_SUFFIXES | BAG_SUFFIXES else cell


def check_identities(table: Table) -> None:
    """Refuse what could put one person on both sides of a split."""
    owners: dict[str, str] = {}
    spellings: dict[str, str] = {}
    for (number, _), slide, patient in zip(table.sheet.lines, table.slide_ids, table.patient_ids, strict=True):
        if slide and not patient:
            raise HistoflowError(f"{table.path}: line {number}: slide {slide} has no patient_id")
        if slide and owners.setdefault(slide, patient) != patient:
            raise HistoflowError(f"{table.path}: slide {slide} belongs to both {owners[slide]} and {patient}")
        if (other := spellings.setdefault(normalize("NFKC", patient).casefold(), patient)) != patient:
            raise HistoflowError(f"{table.path}: IDs {other} and {patient} differ only in letter case; make them agree")
