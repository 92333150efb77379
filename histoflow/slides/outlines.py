"""Outlines drawn in QuPath (GeoJSON), or in ASAP, ImageScope or HALO (XML), in level-0 pixels."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity
from shapely.errors import ShapelyError
from shapely.geometry.base import BaseGeometry

from histoflow.errors import HistoflowError, listed, one_line
from histoflow.slides.finding import find_files
from histoflow.slides.xml_trees import DEEPEST_NESTING, read_xml

_XML_SUFFIXES = frozenset({".xml", ".annotations"})
OUTLINE_SUFFIXES = _XML_SUFFIXES | {".geojson", ".json"}
UNNAMED = "outlined"
MOST_BYTES = 200 * 2**20
MOST_JSON_CONTAINERS = 8_000_000
MOST_CROSSINGS = 20_000
FARTHEST_PX = 1e8
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_EDGES_AT_ONCE = 64
_MALFORMED = (
    SyntaxError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    ShapelyError,
)
# HALO's layout is ImageScope's, with names in place of these numbers.
_REGION_TYPES = {"0": "Polygon", "1": "Rectangle", "2": "Ellipse"}


class _Shape(NamedTuple):
    label: str
    area: BaseGeometry


def read_outlines(path: Path) -> dict[str, BaseGeometry]:
    """The area of each class, less its holes. Points, lines and rulers have no area and are passed over."""
    areas: dict[str, list[BaseGeometry]] = defaultdict(list)
    try:
        if path.stat().st_size > MOST_BYTES:
            raise HistoflowError(f"{path}: larger than the limit of {MOST_BYTES // 2**20} MB for outlines")
        with path.open("rb") as file, np.errstate(all="ignore"):
            shapes = _xml(read_xml(file)) if path.suffix.lower() in _XML_SUFFIXES else _geojson(_json(file.read()))
            for label, area in shapes:
                areas[label.strip() or UNNAMED] += _polygons(area)
        return {label: shapely.union_all(parts) for label, parts in areas.items() if parts}
    except OSError as error:
        raise HistoflowError(f"{path}: cannot be read: {one_line(error)}") from error
    except MemoryError as error:
        raise HistoflowError(f"{path}: there is not enough memory to read it") from error
    except _MALFORMED as error:
        cause = one_line(error)[:300]
        raise HistoflowError(f"{path}: cannot be read as QuPath, ASAP, ImageScope or HALO outlines: {cause}") from error


def outline_files(folder: Path, slide_ids: Collection[str]) -> dict[str, list[Path]]:
    """Those that are named after one of these slides."""
    files = find_files([folder], OUTLINE_SUFFIXES)
    found: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        # QuPath writes slide.svs.geojson, and the ID of slide.ome.tif is 'slide.ome'.
        if name := next(
            (name for name in (file.stem, Path(file.stem).stem, f"{file.stem}.ome") if name in slide_ids), None
        ):
            found[name].append(file)
    if not found:
        raise HistoflowError(
            f"{folder}: no outline file is named after a slide; it has {listed(f.name for f in files[:2])}"
        )
    return dict(found)


def read_slide_outlines(files: Iterable[Path], scanned_corner: tuple[int, ...]) -> dict[str, BaseGeometry]:
    """One slide's files together. QuPath counts from the corner of the scanned area, and the XML formats do not."""
    areas: dict[str, BaseGeometry] = {}
    for file in files:
        shift = (0, 0) if file.suffix.lower() in _XML_SUFFIXES else scanned_corner
        for label, area in read_outlines(file).items():
            areas[label] = shapely.union_all([areas.get(label), affinity.translate(area, *shift)])
    return areas


def covered_shares(area: BaseGeometry, coords: np.ndarray, side: int) -> np.ndarray:
    """How much of each tile lies in the area."""
    tiles = shapely.box(coords[:, 0], coords[:, 1], coords[:, 0] + side, coords[:, 1] + side)
    shapely.prepare(area)
    shares = shapely.contains(area, tiles).astype(float)
    on_edge = shapely.intersects(area, tiles) & (shares == 0)
    shares[on_edge] = shapely.area(shapely.intersection(area, tiles[on_edge])) / side**2
    return shares


def _polygons(area: BaseGeometry) -> list[BaseGeometry]:
    """Hand-drawn outlines often cross themselves."""
    if not (abs(shapely.get_coordinates(area)) <= FARTHEST_PX).all():
        raise ValueError(f"a point is not a number within {FARTHEST_PX:,.0f} px of the slide's corner")
    if not area.is_valid:
        _require_few_crossings(area)
        area = shapely.make_valid(area, method="structure", keep_collapsed=False)
    return [part for part in shapely.get_parts(area) if part.area > 0]


def _require_few_crossings(area: BaseGeometry) -> None:
    """Mending a tangle takes time and memory for each crossing, and n points can have n squared."""
    if shapely.get_num_coordinates(area) ** 2 <= MOST_CROSSINGS:
        return
    parts = [area]
    while any(hasattr(part, "geoms") for part in parts):
        parts = list(shapely.get_parts(parts))
    points, ring = shapely.get_coordinates(shapely.get_rings(parts), return_index=True)
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[ring[:-1] == ring[1:]])
    tree, crossings = shapely.STRtree(edges), 0
    for start in range(0, len(edges), _EDGES_AT_ONCE):
        crossings += tree.query(edges[start : start + _EDGES_AT_ONCE], "crosses").shape[1]
        if crossings > 2 * MOST_CROSSINGS:  # each is met from both of its edges
            raise ValueError(f"an outline crosses itself more often than the limit of {MOST_CROSSINGS:,} times")


def _json(content: bytes) -> Any:
    """Measured first, since each pair of brackets costs far more memory than its two bytes."""
    brackets = np.frombuffer(_JSON_STRING.sub(b"", content).translate(None, _ALL_BUT_BRACKETS), np.uint8)
    opening = np.isin(brackets[: 2 * MOST_JSON_CONTAINERS], list(b"[{"))
    if np.cumsum(2 * opening.astype(np.int8) - 1, dtype=np.int32).max(initial=0) > DEEPEST_NESTING:
        raise ValueError(f"its JSON is nested past the limit of {DEEPEST_NESTING} levels")
    if len(brackets) > 2 * MOST_JSON_CONTAINERS:
        raise ValueError(f"its JSON is over the limit of {MOST_JSON_CONTAINERS:,} points and objects")
    return json.loads(content)


def _geojson(content: Any) -> Iterator[_Shape]:
    features = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        properties = feature.get("properties") or {}
        if properties.get("objectType", "annotation") != "annotation":  # cells and other detections
            continue
        kind = properties.get("classification") or {}
        label = kind if isinstance(kind, str) else kind.get("name") or ": ".join(kind.get("names", ()))
        yield _Shape(
            str(label or properties.get("name") or ""), shapely.geometry.shape(feature.get("geometry", feature))
        )


def _xml(root: Element) -> Iterator[_Shape]:
    if root.tag == "ASAP_Annotations":
        return _asap(root)
    if root.tag == "Annotations":
        return _imagescope(root)
    raise ValueError(f"its root element is <{root.tag}>")


def _asap(root: Element) -> Iterator[_Shape]:
    for shape in root.iter("Annotation"):
        points = _points(sorted(shape.iter("Coordinate"), key=lambda point: int(point.get("Order", 0))))
        if shape.get("Type") in ("Polygon", "Spline", "Rectangle") and len(points) > 2:
            group = shape.get("PartOfGroup", "None")
            yield _Shape("" if group == "None" else group, shapely.Polygon(points))


def _imagescope(root: Element) -> Iterator[_Shape]:
    for layer in root.iter("Annotation"):
        attributes = (each.get("Value") or each.get("Name", "") for each in layer.iterfind("Attributes/Attribute"))
        name = layer.get("Name") or next((text for text in attributes if text != "Description"), "")
        drawn: dict[bool, list[_Shape]] = {False: [], True: []}
        for region in layer.iter("Region"):
            if area := _imagescope_area(region):
                label = name or region.get("Text") or f"layer {layer.get('Id')}"
                drawn[region.get("NegativeROA") == "1"].append(_Shape(label, shapely.union_all(_polygons(area))))
        negatives = shapely.STRtree([hole for _, hole in drawn[True]])
        for label, area in drawn[False]:
            # A negative region cuts the regions around it, and not an island drawn inside it.
            holes = [hole for hole in negatives.geometries[negatives.query(area)] if not hole.contains(area)]
            yield _Shape(label, area.difference(shapely.union_all(holes)) if holes else area)


def _imagescope_area(region: Element) -> BaseGeometry | None:
    kind, points = region.get("Type", "0"), _points([each for each in region.iter() if each.tag in ("Vertex", "V")])
    kind = _REGION_TYPES.get(kind, kind)
    if not kind.isdigit() and kind not in (*_REGION_TYPES.values(), "Ruler", "Pin"):
        raise ValueError(f"region type '{kind}' is not known")
    if kind not in _REGION_TYPES.values() or len(points) < 2 or region.get("HasEndcaps") == "1":  # an open line
        return None
    (left, top), (right, bottom) = np.min(points, axis=0), np.max(points, axis=0)
    if kind == "Ellipse":
        circle = shapely.Point((left + right) / 2, (top + bottom) / 2).buffer(0.5)
        return affinity.scale(circle, right - left, bottom - top)
    if len(points) > 2:
        return shapely.Polygon(points)
    return shapely.box(left, top, right, bottom) if kind == "Rectangle" else None


def _points(elements: list[Element]) -> list[list[float]]:
    """ASAP writes decimal commas on some systems."""
    return [[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements]
