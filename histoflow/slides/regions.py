"""The part of a slide that its outlines allow tiles in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import shapely
from shapely.geometry.base import BaseGeometry

from histoflow.errors import HistoflowError, listed
from histoflow.files import digest_of
from histoflow.slides.identity import content_digest
from histoflow.slides.outlines import read_slide_outlines
from histoflow.slides.slide import Slide

_LEFT_OUT = re.compile(r"ignore\*?|exclu(de|ded|sion)|art[ei]facts?")


@dataclass(frozen=True)
class Region:
    files: Sequence[Path]
    classes: Sequence[str] = ()
    """With none, every class counts. Either way, a class named like 'Ignore' or 'Exclude' is a hole unless chosen."""

    @cached_property
    def digest(self) -> str:
        return digest_of([sorted(map(content_digest, self.files)), sorted(set(map(_key, self.classes)))])

    def area(self, slide: Slide) -> BaseGeometry:
        if not self.files:
            raise HistoflowError(f"{slide.path}: no outline file is named after it")
        drawn, chosen = read_slide_outlines(self.files, slide.scanned_corner), set(map(_key, self.classes))
        holes = {name for name in drawn if _LEFT_OUT.fullmatch(_key(name)) and _key(name) not in chosen}
        wanted = [area for name, area in drawn.items() if (_key(name) in chosen if chosen else name not in holes)]
        if not wanted:
            sought = f"of class {listed(self.classes)}" if chosen else "around an area to tile"
            raise HistoflowError(f"{self.files[0]}: no outline {sought}; it has {listed(sorted(drawn)) or 'none'}")
        return shapely.union_all(wanted).difference(shapely.union_all([shapely.Polygon(), *map(drawn.get, holes)]))


def _key(name: str) -> str:
    return " ".join(name.split()).casefold()
