"""Reading a CSV, TSV or xlsx file as people save it, with every cell kept as text."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from histoflow.errors import HistoflowError, listed, one_line

MOST_BYTES = 200 * 2**20
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 100
_INVISIBLE = str.maketrans("\xa0", " ", "\0\u200b\ufeff")
_FORMULA_GUARD = re.compile(r"^'(?=[=@+\-])")

Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Sheet:
    path: Path
    header: list[str]
    lines: list[Line]
    """Each row that is not empty, with its line number in the file."""

    def has(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.header)

    def column(self, name: str) -> list[str]:
        places = [place for place, title in enumerate(self.header) if column_key(title) == column_key(name)]
        if not places:
            raise HistoflowError(f"{self.path}: no column '{name}'; it has {listed(filter(None, self.header), 12)}")
        first, *others = ([cells[place] for _, cells in self.lines] for place in places)
        if any(other != first for other in others):
            raise HistoflowError(f"{self.path}: {len(places)} different columns are named '{name}'")
        return first

    def optional_column(self, name: str) -> list[str]:
        return self.column(name) if self.has(name) else [""] * len(self.lines)


def column_key(title: str) -> str:
    """'Slide ID', 'slide-id' and 'slide_id' are one column. The sign in 'ER-' stays."""
    return re.sub(r"[\s_]+|[-.](?=[^\W\d])", "", title).casefold()


def read_sheet(path: Path, id_columns: Collection[str]) -> Sheet:
    """The header is the first row that names one of `id_columns`; titles and notes above it are skipped."""
    if not path.is_file():
        raise HistoflowError(f"{path}: no such file")
    if path.stat().st_size > MOST_BYTES:
        raise HistoflowError(f"{path}: larger than the limit of {MOST_BYTES // 2**20} MB for a table")
    wanted = set(map(column_key, id_columns))
    readings = _workbook_sheets(path) if path.suffix.lower() in (".xlsx", ".xlsm") else _text_readings(path)
    try:
        found = [(header, lines) for lines in readings if (header := _find_header(lines, wanted))]
        if not found:
            raise HistoflowError(f"{path}: no column named {' or '.join(id_columns)}")
        # A one-column header reads the same with every separator, so the widest reading is the true one.
        header, lines = max(found, key=lambda reading: len(reading[0]))
        if path.suffix.lower().startswith(".xls") and len(found) > 1:
            raise HistoflowError(f"{path}: {len(found)} sheets have an ID column; save the right one on its own")
        return Sheet(path, header, list(_body(path, header, lines)))
    except csv.Error as error:
        raise HistoflowError(f"{path}: not valid CSV; check its quotation marks ({error})") from error


def _find_header(lines: Iterator[Line], wanted: set[str]) -> list[str] | None:
    try:
        for _, cells in islice(lines, _LINES_ABOVE_HEADER):
            if wanted & set(map(column_key, cells)):
                return cells
    except csv.Error:  # quoted cells are malformed when read with the wrong separator
        pass
    return None


def _body(path: Path, header: list[str], lines: Iterator[Line]) -> Iterator[Line]:
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise HistoflowError(f"{path}: line {number} has {len(cells)} cells but the header has {len(header)}")
        cells = (cells + [""] * len(header))[: len(header)]
        if any(cells) and cells != header:
            yield number, cells


def _text_readings(path: Path) -> list[Iterator[Line]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise HistoflowError(f"{path}: not UTF-8 text (byte {error.start}); save it as 'CSV UTF-8' or .xlsx") from error
    return [_text_lines(text, separator) for separator in _SEPARATORS]


def _text_lines(text: str, separator: str) -> Iterator[Line]:
    # Spaces that line columns up may follow a closing quotation mark, which strict reading would refuse.
    text = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    for cells in reader:
        yield reader.line_num, [_clean(cell) for cell in cells]


def _workbook_sheets(path: Path) -> list[Iterator[Line]]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise HistoflowError(f"{path}: cannot be read as a workbook: {one_line(error)}") from error
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs store a wrong size, which would cut rows off
    return [
        enumerate(([_shown(cell.value, cell.number_format) for cell in row] for row in sheet.iter_rows()), 1)
        for sheet in book.worksheets
    ]


def _shown(value: object, number_format: str | None) -> str:
    """A workbook cell as its user sees it: 7 in the format 000 is the ID 007."""
    if isinstance(value, int) and number_format and set(number_format) == {"0"}:
        return f"{value:0{len(number_format)}d}"
    return "" if value is None else _clean(str(value))


def _clean(cell: str) -> str:
    return _FORMULA_GUARD.sub("", cell.translate(_INVISIBLE).strip())
