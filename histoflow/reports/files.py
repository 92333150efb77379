"""Result files: CSV that is safe to open in a spreadsheet, and metrics under their logged names."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from histoflow.files import atomic_write
from histoflow.stats.bootstrap import Estimate

_FORMULA = re.compile(r"[=@]|[+-](?![\d.]*$|[+/-]*$)")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Numbers are unrounded. Text that a spreadsheet would run gets a leading apostrophe, which `read_sheet` drops."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with atomic_write(path) as temporary, temporary.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_as_text, columns))
        writer.writerows([_as_text(row.get(column)) for column in columns] for row in rows)


def flat_metrics(scores: Mapping[str, Estimate]) -> dict[str, float | None]:
    suffixes = "", "_ci_low", "_ci_high"
    return {
        name + suffix: value for name, values in scores.items() for suffix, value in zip(suffixes, values, strict=True)
    }


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
