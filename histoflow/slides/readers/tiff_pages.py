"""The pixels of one TIFF page, block by block."""

from collections.abc import Sequence

import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from histoflow.slides.readers.base import NOT_RGB, on_glass
from histoflow.slides.readers.blocks import BlockLevel, SharedFile, Size, decode_jpeg, require_stated_size

_UNCOMPRESSED_ROWS = 16
_JPEG_2000 = (
    COMPRESSION.JPEG2000,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.APERIO_JP2000_YCBC,
)
_ALPHA_MODES: dict[object, str] = {EXTRASAMPLE.ASSOCALPHA: "RGBa", EXTRASAMPLE.UNASSALPHA: "RGBA"}


def page_size(page: TiffPage) -> Size:
    return int(page.imagewidth), int(page.imagelength)


def tiff_level(pages: Sequence[TiffPage], file: SharedFile) -> BlockLevel:
    """From one RGB page, or from a page each for red, green and blue."""
    first = pages[0]
    _require_rgb(first, len(pages))
    planes = [
        _Plane(page, number, file)
        for page in pages
        for number in range(page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1)
    ]
    if len({(plane.block, page_size(plane.page), plane.page.dtype) for plane in planes}) > 1:
        raise ValueError("its channels are stored in different ways")
    alpha = _ALPHA_MODES.get(first.extrasamples[0]) if first.samplesperpixel == 4 and first.extrasamples else None

    def decode(number: int) -> np.ndarray | None:
        parts = [part for plane in planes if (part := plane.decode(number)) is not None]
        if len(parts) < len(planes):
            return None
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        if pixels.dtype.itemsize == 2:
            pixels = (pixels >> 8).astype(np.uint8)
        if alpha:
            return on_glass(
                Image.frombytes(alpha, (pixels.shape[1], pixels.shape[0]), pixels.tobytes()).convert("RGBA")
            )
        return pixels[..., :3]

    return BlockLevel(page_size(first), planes[0].block, decode, file.close)


def _require_rgb(page: TiffPage, count: int) -> None:
    if count == 3:
        colours = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
    elif page.photometric == PHOTOMETRIC.YCBCR:  # only a JPEG decoder turns it into RGB
        colours = _is_colour_jpeg(page)
    else:
        colours = page.photometric == PHOTOMETRIC.RGB and page.samplesperpixel in (3, 4)
    if not colours:
        kind = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"it {NOT_RGB}: it has {page.samplesperpixel * count} channel(s), stored as {kind}")
    if page.dtype is None or page.dtype.kind != "u" or page.bitspersample not in (8, 16) or page.imagedepth != 1:
        raise ValueError(f"it {NOT_RGB} of 8 or 16 bits a channel")


def _is_colour_jpeg(page: TiffPage) -> bool:
    layout = page.compression, page.planarconfig, page.samplesperpixel, page.bitspersample
    return layout == (COMPRESSION.JPEG, PLANARCONFIG.CONTIG, 3, 8)


class _Plane:
    """A page's samples, or one of them if they are stored apart."""

    def __init__(self, page: TiffPage, number: int, file: SharedFile) -> None:
        self.page, self._file = page, file
        self._stored = (page.tilewidth, page.tilelength) if page.is_tiled else (page.imagewidth, page.rowsperstrip)
        count = -(-page.imagewidth // self._stored[0]) * -(-page.imagelength // self._stored[1])
        self._first = number * count
        if min(len(page.dataoffsets), len(page.databytecounts)) < self._first + count:
            raise ValueError("its table of blocks is incomplete")
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > file.size:
            raise ValueError("the file is cut short")
        # An uncompressed image is often one strip, of which any rows can be read alone.
        self._by_rows = not page.is_tiled and (page.compression, page.predictor, page.fillorder) == (1, 1, 1)
        self.block: Size = (page.imagewidth, _UNCOMPRESSED_ROWS) if self._by_rows else self._stored
        if page.photometric != PHOTOMETRIC.YCBCR:  # converters copy this tag to RGB files, which tifffile then refuses
            page.subsampling = None
        # These read from tifffile's own handle, which is closed by the time that blocks are decoded.
        self._tables, self._decode = page.jpegtables, page.decode

    def decode(self, number: int) -> np.ndarray | None:
        """(rows, columns, samples)."""
        page, index = self.page, self._first + number
        if self._by_rows:
            rows = range(number * _UNCOMPRESSED_ROWS, min((number + 1) * _UNCOMPRESSED_ROWS, page.imagelength))
            return np.stack([self._row(row) for row in rows])
        if not page.databytecounts[index]:
            return None
        data = self._file.read(page.dataoffsets[index], page.databytecounts[index])
        if _is_colour_jpeg(page):
            return decode_jpeg(data, self.block, tables=self._tables, is_rgb=page.photometric == PHOTOMETRIC.RGB)
        if page.compression == COMPRESSION.JPEG and (page.shaped[-1], page.bitspersample) == (1, 8):
            return decode_jpeg(data, self.block, tables=self._tables)[..., :1]
        if page.compression in _JPEG_2000:
            require_stated_size(data, self.block)
        return np.asarray(self._decode(data, index, jpegtables=self._tables)[0])[0]

    def _row(self, row: int) -> np.ndarray:
        page, (strip, within) = self.page, divmod(row, self._stored[1])
        index, count = self._first + strip, page.imagewidth * page.shaped[-1] * page.bitspersample // 8
        if (within + 1) * count > page.databytecounts[index]:
            raise ValueError("a strip is cut short")
        data = self._file.read(page.dataoffsets[index] + within * count, count)
        return np.frombuffer(data, f"{page.parent.byteorder}u{page.bitspersample // 8}").reshape(page.imagewidth, -1)
