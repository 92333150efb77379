"""The options that every command with a table has."""

from pathlib import Path
from typing import Annotated, overload

from histoflow.cohorts.source import TableSource
from histoflow.errors import HistoflowError
from histoflow.workflows.options import PathLike, Paths, Words, as_paths, as_words

Join = Annotated[Paths, "a further table, of slides or patients, or a CLAM splits file; repeatable"]
Column = Annotated[Words, "a column's name in your table, as in patient_id=MRN or slide_id=scan; repeatable"]
Sheet = Annotated[Words, "the sheet to read, if a workbook has several tables; one for each workbook"]


@overload
def table_source(table: PathLike, join: Paths, column: Words, sheet: Words) -> TableSource: ...
@overload
def table_source(table: None, join: Paths, column: Words, sheet: Words) -> None: ...
def table_source(table: PathLike | None, join: Paths, column: Words, sheet: Words) -> TableSource | None:
    if table is None:
        if join or column or sheet:
            raise HistoflowError("--join, --column and --sheet need --table")
        return None
    joins = tuple(as_paths(join)) if join else ()
    return TableSource(Path(table).expanduser(), joins, _column_names(column), tuple(as_words(sheet)))


def _column_names(column: Words) -> dict[str, str]:
    names: dict[str, str] = {}
    for text in as_words(column):
        ours, _, theirs = (part.strip() for part in text.partition("="))
        if not (ours and theirs) or names.setdefault(ours, theirs) != theirs:
            raise HistoflowError(f"--column {text}: give each name once, as in patient_id=MRN")
    return names
