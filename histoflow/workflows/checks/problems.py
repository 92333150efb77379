"""What a check has found. Where a command would stop at the first fault, a check notes it and goes on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from histoflow.errors import HistoflowError, noting_faults

Level = Literal["error", "warning"]


class Problem(NamedTuple):
    level: Level
    what: str
    items: list[str]


class Problems:
    def __init__(self) -> None:
        self._items: dict[tuple[Level, str], dict[str, None]] = {}
        self.pictures: dict[str, bytes] = {}
        """Of the slides in which no tissue was found, by slide ID."""

    def add(self, level: Level, what: str, items: Iterable[object]) -> None:
        for item in items:
            self._items.setdefault((level, what), {})[str(item)] = None

    @contextmanager
    def noting(self, what: str, level: Level = "error") -> Iterator[None]:
        def note(causes: Iterable[object]) -> None:
            self.add(level, what, (cause for cause in causes if not self._has(str(cause))))

        try:
            with noting_faults(note):
                yield
        except (HistoflowError, OSError) as error:
            note([error])

    def worst_first(self) -> list[Problem]:
        return sorted((Problem(*key, list(items)) for key, items in self._items.items()), key=lambda each: each.level)

    def _has(self, item: str) -> bool:
        return any(item in items for items in self._items.values())
