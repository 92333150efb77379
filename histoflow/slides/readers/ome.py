"""What an OME-TIFF's XML says about its scan."""

import io
from typing import NamedTuple
from xml.etree.ElementTree import Element

from histoflow.slides.readers.base import is_reduction
from histoflow.slides.readers.blocks import Size
from histoflow.slides.xml_trees import read_xml

MICRONS = {
    "pm": 1e-6, "\u00c5": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6,
    **dict.fromkeys(("\u00b5m", "\u03bcm", "um", "micron", "microns"), 1.0),
}  # fmt: skip
_LARGEST_LABEL_PX = 2048
_PRIMARIES = 0xFF0000, 0x00FF00, 0x0000FF


class Scan(NamedTuple):
    mpp: tuple[float, float] | None
    channels: int
    channel_order: tuple[int, ...]
    """Which of three pages are red, green and blue."""


def describe_scan(xml: str, size: Size) -> Scan:
    """Of the image of this size. The others are its label, overview or levels, which have coarser pixels."""
    images = read_xml(io.StringIO(xml)).findall("{*}Image/{*}Pixels")
    own = next((each for each in images if _sides(each) == size), None)
    if own is None:
        return Scan(None, 1, (0, 1, 2))
    if int(own.get("SizeZ", 1)) * int(own.get("SizeT", 1)) > 1:
        raise ValueError("it is a stack of focal planes or time points; save one of them")
    mpp = _mpp(own)
    # A converter may copy the scan's scale to every image, so a scene also has to be larger than a label.
    alike = [_sides(each) for each in images if each is not own and _mpp(each) == mpp]
    if mpp and (
        others := [sides for sides in alike if min(sides) > _LARGEST_LABEL_PX and not is_reduction(sides, size)]
    ):
        raise ValueError(f"it holds {len(others) + 1} scans; save each as a file of its own")
    colours = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in own.findall("{*}Channel")]
    order = tuple(map(colours.index, _PRIMARIES)) if sorted(colours) == sorted(_PRIMARIES) else (0, 1, 2)
    return Scan(mpp, int(own.get("SizeC", 1)), order)


def _mpp(pixels: Element) -> tuple[float, float] | None:
    units = [MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), 0) for axis in "XY"]
    across, down = (float(pixels.get(f"PhysicalSize{axis}", 0)) * unit for axis, unit in zip("XY", units, strict=True))
    return (across, down or across) if across else None


def _sides(pixels: Element) -> Size:
    return int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))
