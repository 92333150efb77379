"""Decoding a TIFF level's JPEG blocks directly, without OpenSlide's RGBA compositing."""

import re
import threading
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import simplejpeg
import tifffile

CACHE_BYTES = 96 * 2**20
LARGEST_BLOCK_PIXELS = 4096**2
_START_OF_IMAGE = b"\xff\xd8"
# Aperio stores RGB without saying so in the JPEG stream. This Adobe marker says it.
_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"


class DamagedBlockError(Exception):
    """Damage that OpenSlide would paint over."""


class DirectLevel:
    """One pyramid level. `read` raises ValueError for anything unusual, and the caller asks OpenSlide."""

    def __init__(self, page: tifffile.TiffPage, file: BinaryIO) -> None:
        self._file, self._file_lock = file, threading.Lock()
        self._offsets, self._sizes = page.dataoffsets, page.databytecounts
        self._height, self._width = page.tilelength, page.tilewidth
        self._blocks_per_row = -(-page.imagewidth // page.tilewidth)
        colour = _RGB_MARKER if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
        self._header = _START_OF_IMAGE + colour + (page.jpegtables or b"")[2:-2]
        # Tiles seldom line up with blocks, so neighbouring tiles share them.
        self._block = lru_cache(CACHE_BYTES // (3 * self._height * self._width))(self._decode)

    def read(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        region = np.empty((height, width, 3), np.uint8)
        for row, rows_from, rows_to in _spans(top, height, self._height):
            for column, columns_from, columns_to in _spans(left, width, self._width):
                region[rows_to, columns_to] = self._block(row * self._blocks_per_row + column)[rows_from, columns_from]
        return region

    def release(self) -> None:
        self._block.cache_clear()
        self._file.close()

    def _decode(self, index: int) -> np.ndarray:
        if index >= min(len(self._offsets), len(self._sizes)) or self._sizes[index] > 6 * LARGEST_BLOCK_PIXELS:
            raise ValueError("damaged block table")
        with self._file_lock:
            self._file.seek(self._offsets[index])
            data = self._file.read(self._sizes[index])
        stream = self._header + data[2:]
        if simplejpeg.decode_jpeg_header(stream)[:2] != (self._height, self._width):
            raise ValueError("unexpected block size")
        # Without `strict`, libjpeg paints the damaged part of a block grey and carries on.
        try:
            return simplejpeg.decode_jpeg(stream, fastdct=False, fastupsample=False, strict=True)
        except ValueError as error:
            # OpenSlide lets unused bytes pass. A few are padding; more mean that decoding lost its place.
            if re.search(r"\d\d+ extraneous bytes", str(error)):
                raise DamagedBlockError(str(error)) from error
            raise


def open_direct_level(path: Path, size: tuple[int, int]) -> DirectLevel | None:
    """The level of this width and height, if the file has exactly one and it is plain tiled JPEG."""
    try:
        with tifffile.TiffFile(path) as tiff:
            pages = [page.aspage() for page in tiff.pages]
            matches = [page for page in pages if page.is_tiled and (page.imagewidth, page.imagelength) == size]
            if len(matches) == 1 and _is_plain_jpeg(matches[0]):
                return DirectLevel(matches[0], path.open("rb", buffering=0))
    except ValueError:
        pass
    return None


def _is_plain_jpeg(page: tifffile.TiffPage) -> bool:
    return (
        page.compression == tifffile.COMPRESSION.JPEG
        and page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        and (page.samplesperpixel, page.bitspersample, page.imagedepth) == (3, 8, 1)
        and page.tilewidth * page.tilelength <= LARGEST_BLOCK_PIXELS
    )


def _spans(start: int, length: int, block: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each block that the range touches, the part of that block, and its place in the range."""
    spans = []
    for index in range(start // block, (start + length - 1) // block + 1):
        origin = index * block
        first, last = max(start, origin), min(start + length, origin + block)
        spans.append((index, slice(first - origin, last - origin), slice(first - start, last - start)))
    return spans
