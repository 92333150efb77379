"""Errors that a user can act on. Anything else that is raised is a fault in histoflow."""

import re
from collections.abc import Iterable, Sequence
from typing import Any


class HistoflowError(Exception):
    """Bad input. The message is one line that names the file or option and the cause."""


class ReportedError(HistoflowError):
    """A failure with a result of its own, such as a refused promotion with each gate's figure."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class PartialFailureError(ReportedError):
    """Some inputs of a batch failed. The rest were finished, and `result` accounts for all of them."""


def listed(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message that must stay one line."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def without_passwords(text: str) -> str:
    """For text that may quote a store's address."""
    return re.sub(r"(?i)(password=)[^\s&'\"]+", r"\1***", re.sub(r"(://[^/\s:]*:)\S*@", r"\1***@", text))


def batch_failure(causes: Sequence[str], total: int, unit: str) -> str:
    return (
        causes[0]
        if total == 1
        else f"{len(causes)} of {total} {unit} failed{'; the first' * (len(causes) > 1)}: {causes[0]}"
    )
