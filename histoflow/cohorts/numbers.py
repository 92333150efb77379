"""Numbers as people write them in tables and forms."""

import math
import re
from collections.abc import Iterable

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)? ?%?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d\d?")


def read_number(cell: str) -> float | None:
    """With a decimal point or comma. 45% is 0.45, as a workbook stores it."""
    text = cell.strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    return value if math.isfinite(value) else None


def doubt_about(cells: Iterable[str], others: Iterable[str] = ()) -> str | None:
    """Why a column's numbers could be read in two ways, if they could. `others` are the table's other cells."""
    cells = list(cells)
    with_comma = [cell for cell in cells if "," in cell]
    if with_comma and all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        return f"the comma in '{with_comma[0]}' could mark thousands or decimals"
    with_point = [cell for cell in cells if "." in cell]
    if with_comma and with_point:
        return f"it has both a comma, in '{with_comma[0]}', and a point, in '{with_point[0]}'"
    whole = any(cell.isdigit() and cell != "0" for cell in cells)
    if (
        with_point
        and all(map(_MAYBE_THOUSANDS.fullmatch, with_point))
        and (whole or any(map(_DECIMAL_COMMA.fullmatch, others)))
    ):
        return f"the point in '{with_point[0]}' could mark thousands or decimals"
    shares = [cell for cell in cells if cell.endswith("%")]
    plain = [cell for cell in cells if not cell.endswith("%") and read_number(cell)]
    return f"'{shares[0]}' is a percentage, but '{plain[0]}' is not" if shares and plain else None
