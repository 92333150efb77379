"""What a check has found. Where a command would stop at the first fault, a check notes it and goes on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from histoflow.errors import HistoflowError

Level = Literal["error", "warning"]


class Problem(NamedTuple):
    level: Level
    what: str
    items: list[str]


class Problems:
    def __init__(self) -> None:
        self._items: dict[tuple[Level, str], dict[str, None]] = {}

    def add(self, level: Level, what: str, items: Iterable[object]) -> None:
        for item in items:
            self._items.setdefault((level, what), {})[str(item)] = None

    @contextmanager
    def noting(self, what: str, level: Level = "error") -> Iterator[None]:
        try:
            yield
        except (HistoflowError, OSError) as error:
            if not any(str(error) in items for items in self._items.values()):
                self.add(level, what, [error])

    def worst_first(self) -> list[Problem]:
        return sorted((Problem(*key, list(items)) for key, items in self._items.items()), key=lambda each: each.level)
