"""Which reader takes a file, judged by its content and not its name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import openslide

from histoflow.slides.dicom import series_of
from histoflow.slides.readers.base import BlockReader, Reader
from histoflow.slides.readers.pictures import PictureReader, head_of, is_picture
from histoflow.slides.readers.scanners import ScannerReader
from histoflow.slides.readers.tiff import TiffReader, is_beyond_openslide, is_tiff


def open_reader(path: Path) -> Reader:
    files = series_of(path)
    vendor, head = openslide.OpenSlide.detect_format(files[0]), head_of(files[0])
    if vendor == "dicom":
        from histoflow.slides.readers.dicom import DicomReader  # pydicom is slow to import

        return _either(files[0], partial(DicomReader, files))
    if vendor is None and is_picture(head):
        return PictureReader(path)
    if (vendor is None and is_tiff(head)) or (vendor == "generic-tiff" and is_beyond_openslide(path)):
        return TiffReader(path)
    if vendor is None:
        raise ValueError("its format is not one that histoflow reads" if head else "the file is empty")
    # In these two formats a level is one TIFF page whose blocks neither overlap nor shift.
    if vendor in ("aperio", "generic-tiff"):
        return _either(path, partial(TiffReader, path))
    return ScannerReader(files[0], None)


def _either(path: Path, open_own: Callable[[], BlockReader]) -> Reader:
    try:
        return ScannerReader(path, open_own)
    except openslide.OpenSlideError:
        return open_own()
