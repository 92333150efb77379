"""What an OME-TIFF's XML says about its images."""

import io
from typing import NamedTuple
from xml.etree.ElementTree import Element

from histoflow.slides.readers.blocks import Size
from histoflow.slides.xml_trees import read_xml

MICRONS = {
    "pm": 1e-6, "\u00c5": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6,
    **dict.fromkeys(("\u00b5m", "\u03bcm", "um", "micron", "microns"), 1.0),
}  # fmt: skip
_PRIMARIES = 0xFF0000, 0x00FF00, 0x0000FF


class OmeImage(NamedTuple):
    size: Size
    name: str = ""
    mpp: tuple[float, float] | None = None
    planes: int = 1
    """Focal planes times time points."""
    channels: int = 1
    channel_order: tuple[int, ...] = (0, 1, 2)
    """Which of the pages are red, green and blue."""
    bits: int | None = None


def ome_images(xml: str) -> list[OmeImage]:
    images = read_xml(io.StringIO(xml)).findall("{*}Image")
    return [_described(pixels, image.get("Name", "")) for image in images for pixels in image.findall("{*}Pixels")]


def _described(pixels: Element, name: str) -> OmeImage:
    colours = [int(channel.get("Color", -1)) >> 8 & 0xFFFFFF for channel in pixels.findall("{*}Channel")][:3]
    order = tuple(map(colours.index, _PRIMARIES)) if sorted(colours) == sorted(_PRIMARIES) else (0, 1, 2)
    planes, channels = int(pixels.get("SizeZ", 1)) * int(pixels.get("SizeT", 1)), int(pixels.get("SizeC", 1))
    bits = int(pixels.get("SignificantBits", 0)) or None
    return OmeImage(_sides(pixels), name, _mpp(pixels), planes, channels, order, bits)


def _mpp(pixels: Element) -> tuple[float, float] | None:
    units = [MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), 0) for axis in "XY"]
    across, down = (float(pixels.get(f"PhysicalSize{axis}", 0)) * unit for axis, unit in zip("XY", units, strict=True))
    return (across, down or across) if across else None


def _sides(pixels: Element) -> Size:
    return int(pixels.get("SizeX", 0)), int(pixels.get("SizeY", 0))
