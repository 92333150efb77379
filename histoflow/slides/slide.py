"""An open slide: its size, its physical scale and its pixels."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
import openslide
from PIL import Image

from histoflow.errors import HistoflowError, one_line
from histoflow.slides.dicom import series_in
from histoflow.slides.direct import DamagedBlockError, DirectLevel, open_direct_level

# From a 100x objective to a 1x overview. Outside this the tag is a screen's or printer's dpi, or in the wrong unit.
PLAUSIBLE_MPP = (0.05, 10.0)
LARGEST_SIDE_PX = 1_000_000
# In these formats a level is one TIFF page whose blocks neither overlap nor shift.
_DIRECT_VENDORS = ("aperio", "generic-tiff")
_PROBE_PX = 64


class NeedsMppError(HistoflowError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}; give the true value in an 'mpp' column of --table")
        self.cause = cause


class Slide:
    """Safe to read from several threads. `mpp`, if given, replaces the file's microns per pixel."""

    def __init__(self, path: Path, mpp: float | None = None) -> None:
        self.path = path
        try:
            self._slide = openslide.OpenSlide(series_in(path)[0][0] if path.is_dir() else path)
        except openslide.OpenSlideError as error:
            raise HistoflowError(f"{path}: cannot be opened as a slide: {one_line(error)}") from error
        self.width, self.height = self._slide.dimensions
        if max(self.width, self.height) > LARGEST_SIDE_PX:
            raise HistoflowError(
                f"{path}: {self.width} x {self.height} px is over the limit of {LARGEST_SIDE_PX:,} a side"
            )
        self.mpp_given = mpp is not None
        self.mpp = self._stated_mpp() if mpp is None else mpp
        if not PLAUSIBLE_MPP[0] <= self.mpp <= PLAUSIBLE_MPP[1]:
            raise NeedsMppError(self.path, f"{self.mpp:g} microns per pixel is not a microscope's scale")
        self.downsamples: tuple[float, ...] = self._slide.level_downsamples
        self.level_sizes: tuple[tuple[int, int], ...] = self._slide.level_dimensions
        self._direct: dict[int, DirectLevel | None] = {}
        self._direct_lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for level in filter(None, self._direct.values()):
            level.release()
        self._slide.close()

    @property
    def scanned_corner(self) -> tuple[int, int]:
        """Where the scanned area starts in level 0. QuPath counts from here; it is (0, 0) in most formats."""
        x, y = (int(self._slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
        return x, y

    def level_for(self, downsample: float) -> int:
        """The smallest level that still has this much detail, give or take scanners' rounding."""
        return max((level for level, own in enumerate(self.downsamples) if own <= downsample * 1.02), default=0)

    def read(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        """RGB pixels (height, width, 3) of a region inside the level, in that level's coordinates."""
        try:
            if direct := self._direct_level(level, left, top):
                with suppress(ValueError):
                    return direct.read(left, top, width, height)
        except DamagedBlockError as error:
            raise HistoflowError(f"{self.path}: damaged image data: {error}") from error
        return self.read_with_openslide(level, left, top, width, height)

    def read_with_openslide(self, level: int, left: int, top: int, width: int, height: int) -> np.ndarray:
        corner = round(left * self.downsamples[level]), round(top * self.downsamples[level])
        try:
            region = self._slide.read_region(corner, level, (width, height))
        except openslide.OpenSlideError as error:
            raise HistoflowError(f"{self.path}: damaged image data: {one_line(error)}") from error
        glass = Image.new("RGB", region.size, "white")  # unscanned areas are transparent
        glass.paste(region, mask=region)
        return np.array(glass)

    def _direct_level(self, level: int, left: int, top: int) -> DirectLevel | None:
        with self._direct_lock:
            if level not in self._direct:
                self._direct[level] = self._open_direct(level, left, top)
            return self._direct[level]

    def _open_direct(self, level: int, left: int, top: int) -> DirectLevel | None:
        """The direct reader, provided that it gives OpenSlide's pixels on a sample."""
        if self._slide.properties.get(openslide.PROPERTY_NAME_VENDOR) not in _DIRECT_VENDORS:
            return None
        direct = open_direct_level(self.path, self.level_sizes[level])
        if direct is None:
            return None
        # Away from the origin OpenSlide interpolates between the pixels of a level whose scale is not whole.
        if not self.downsamples[level].is_integer():
            left = top = 0
        width, height = self.level_sizes[level]
        probe = left, top, min(_PROBE_PX, width - left), min(_PROBE_PX, height - top)
        with suppress(ValueError):
            if np.abs(direct.read(*probe).astype(int) - self.read_with_openslide(level, *probe)).mean() < 1:
                return direct
        direct.release()
        return None

    def _stated_mpp(self) -> float:
        properties = self._slide.properties
        if openslide.PROPERTY_NAME_MPP_X not in properties:
            raise NeedsMppError(self.path, "the file does not state its microns per pixel")
        across = float(properties[openslide.PROPERTY_NAME_MPP_X])
        down = float(properties.get(openslide.PROPERTY_NAME_MPP_Y, across))
        if abs(across - down) > 0.02 * across:
            raise NeedsMppError(self.path, f"its pixels are not square ({across:g} x {down:g} microns)")
        return (across + down) / 2
