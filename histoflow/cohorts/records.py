"""Patients' columns from any tables, which need list no slides, joined by patient or by slide."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from histoflow.cohorts.covariates import Covariate
from histoflow.cohorts.sheets import Sheet, read_sheet
from histoflow.cohorts.tables import Table, Value, check_identities, without_suffix
from histoflow.errors import HistoflowError, listed

ID_COLUMNS = ("patient_id", "case_submitter_id", "bcr_patient_barcode", "case_id", "patient", "slide_id")
_SUMMARIES = ("total", "totals", "sum", "mean", "average", "median")
_MARKER_WEIGHTS = "lesion_tiles"


@dataclass(frozen=True)
class Records:
    tables: list[Table]
    id_column: str | None
    """None where each row is taken for a patient."""

    @property
    def patients(self) -> list[str]:
        return sorted(set(self.tables[0].patient_ids))

    def has(self, column: str) -> bool:
        return any(table.sheet.has(column) for table in self.tables)

    def table_with(self, column: str) -> Table:
        """The first that has it. If none has, the first table then names its own columns in the error."""
        return next((table for table in self.tables if table.sheet.has(column)), self.tables[0])

    def values(self, covariate: Covariate, *, averaged: bool = False) -> Mapping[str, Value]:
        """Averaged over a patient's slides by their lesion tiles, the TIL index equals that of the pooled tiles."""
        table = self.table_with(covariate.name)
        return (
            table.means(covariate.name, _MARKER_WEIGHTS) if averaged and not covariate.levels else covariate.read(table)
        )


def read_records(paths: Sequence[Path], known_column: str, id_column: str | None = None) -> Records:
    """`known_column` finds the header in a table that has no IDs."""
    names = [*([id_column] if id_column else []), *ID_COLUMNS]
    sheets = [read_sheet(path, [*names, known_column]) for path in paths]
    chosen = id_column or next(filter(sheets[0].has, names), None)
    if len(sheets) > 1 and not chosen:
        raise HistoflowError(f"{paths[0]}: has no patient_id or slide_id to join on; name its ID column with --id")
    first = _table(sheets[0], chosen)
    return Records([first, *(_joined(sheet, first, names) for sheet in sheets[1:])], chosen)


def _table(sheet: Sheet, id_column: str | None) -> Table:
    if not sheet.lines:
        raise HistoflowError(f"{sheet.path}: there are no rows below the header")
    width = len(str(len(sheet.lines)))
    ids = sheet.column(id_column) if id_column else [f"row {n:0{width}}" for n in range(1, len(sheet.lines) + 1)]
    if "" in ids:
        raise HistoflowError(f"{sheet.path}: line {sheet.lines[ids.index('')][0]} has no {id_column}")
    if sums := [place for place, name in enumerate(ids) if name.casefold().rstrip(":") in _SUMMARIES]:
        raise HistoflowError(
            f"{sheet.path}: line {sheet.lines[sums[0]][0]}, '{ids[sums[0]]}', is no patient; remove it"
        )
    slides = list(map(without_suffix, sheet.column("slide_id"))) if sheet.has("slide_id") else ids
    table = Table(sheet, slides, slides if id_column == "slide_id" else ids)
    check_identities(table)
    return table


def _joined(sheet: Sheet, first: Table, names: Sequence[str]) -> Table:
    """Its rows get the first table's patients: through their slides, where both tables list slides."""
    if not (own := next(filter(sheet.has, names), None)):
        raise HistoflowError(f"{sheet.path}: has no patient_id or slide_id to join on")
    table = _table(sheet, own)
    owners = dict(zip(first.slide_ids, first.patient_ids, strict=True))
    rows = zip(table.slide_ids, table.patient_ids, strict=True)
    table = Table(sheet, table.slide_ids, [(slide and owners.get(slide)) or patient for slide, patient in rows])
    if not set(table.patient_ids) & set(first.patient_ids):
        theirs, ours = (listed(each.patient_ids, 2) for each in (table, first))
        raise HistoflowError(f"{sheet.path}: none of its IDs ({theirs}) is in {first.path} ({ours})")
    return table
