"""Bag files: one slide's tile features, in the layout that CLAM and torchmil read."""

import hashlib
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from pydantic import ValidationError

from histoflow.errors import HistoflowError, one_line
from histoflow.features.recipe import Recipe
from histoflow.files import atomic_write

FORMAT_VERSION = 1
BAG_SUFFIXES = frozenset({".h5", ".hdf5"})
MOST_VALUES = 2**30
_OWN_ATTRIBUTES = ("format_version", "recipe")


@dataclass(frozen=True)
class Bag:
    features: np.ndarray
    """(n, d) float32."""
    coords: np.ndarray | None = None
    """(n, 2): x and y of each tile's top-left corner at level 0."""
    recipe: Recipe | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    """How the bag came about. Unlike the recipe, none of it stops a model from taking the bag."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.features).data).hexdigest()[:16]


def checked_bag(source: object, features: Any, coords: Any = None, recipe: Recipe | None = None) -> Bag:
    """A bag from untrusted values. `source` names them in errors."""
    features = _numbers(source, "features", features, np.float32)
    if features.size == 0:
        raise HistoflowError(f"{source}: the bag is empty")
    if features.ndim != 2:
        raise HistoflowError(f"{source}: features must be a row a tile, but their shape is {features.shape}")
    if coords is not None:
        coords = _numbers(source, "coords", coords, np.float64)
        if coords.shape != (len(features), 2):
            raise HistoflowError(f"{source}: {len(features)} rows of features, but coords have shape {coords.shape}")
    return Bag(features, coords, recipe)


def read_bag(source: Path | bytes, name: object = None) -> Bag:
    name = name or source
    try:
        with h5py.File(io.BytesIO(source) if isinstance(source, bytes) else source, "r") as file:
            features = _dataset(file, "features", name)
            if features is None:
                raise HistoflowError(f"{name}: no 'features' dataset")
            recipe, origin = _header(file, name)
            bag = checked_bag(name, features, _dataset(file, "coords", name), recipe)
    except (OSError, KeyError, RuntimeError) as error:
        raise HistoflowError(f"{name}: not a readable HDF5 bag: {one_line(error)}") from error
    return Bag(bag.features, bag.coords, recipe, origin)


def read_header(path: Path) -> tuple[Recipe | None, dict[str, Any]]:
    """Recipe and origin without the features. A file that is not a whole HDF5 file has neither."""
    try:
        with h5py.File(path, "r") as file:
            return _header(file, path)
    except OSError:
        return None, {}


def tile_side(bag: Bag) -> float:
    """In level-0 pixels. Other tools' bags may not state it; the commonest step between neighbours in a row is it."""
    if stated := bag.origin.get("tile_side_level0"):
        return float(stated)
    coords = np.asarray(bag.coords)
    steps = [np.diff(coords[np.lexsort(coords.T[order])], axis=0)[:, order] for order in ([0, 1], [1, 0])]
    along = np.concatenate([step[(step[:, 1] == 0) & (step[:, 0] > 0), 0] for step in steps])
    if not len(along):
        raise HistoflowError("the bag does not state its tiles' size, and has too few tiles to show it")
    values, counts = np.unique(along, return_counts=True)
    return float(values[counts.argmax()])


def bag_bytes(bag: Bag) -> bytes:
    buffer = io.BytesIO()
    _write(bag, buffer)
    return buffer.getvalue()


def write_bag(bag: Bag, path: Path) -> None:
    with atomic_write(path) as temporary:
        _write(bag, temporary)


def _write(bag: Bag, target: Path | io.BytesIO) -> None:
    with h5py.File(target, "w") as file:
        file["features"] = bag.features
        if bag.coords is not None:
            file["coords"] = bag.coords.astype(np.int64)
        file.attrs.update(bag.origin, format_version=FORMAT_VERSION)
        if bag.recipe:
            file.attrs["recipe"] = bag.recipe.model_dump_json()


def _header(file: h5py.File, name: object) -> tuple[Recipe | None, dict[str, Any]]:
    origin = {key: value for key, value in file.attrs.items() if key not in _OWN_ATTRIBUTES}
    if "recipe" not in file.attrs:
        return None, origin
    if not np.array_equal(file.attrs.get("format_version"), FORMAT_VERSION):
        raise HistoflowError(f"{name}: bag format {file.attrs.get('format_version')} needs a newer histoflow")
    try:
        return Recipe.model_validate_json(file.attrs["recipe"]), origin
    except ValidationError as error:
        raise HistoflowError(f"{name}: its recipe is damaged") from error


def _dataset(file: h5py.File, key: str, name: object) -> np.ndarray | None:
    link = file.get(key, getlink=True)
    if link is None:
        return None
    # HDF5 can point into other files, which would let a request read the server's disk.
    dataset = file[key] if isinstance(link, h5py.HardLink) else None
    if not isinstance(dataset, h5py.Dataset) or dataset.is_virtual or dataset.external:
        raise HistoflowError(f"{name}: '{key}' is not an array stored in this file")
    if dataset.dtype.kind not in "fiu" or dataset.shape is None:
        raise HistoflowError(f"{name}: '{key}' does not hold numbers")
    if dataset.size > MOST_VALUES:
        raise HistoflowError(f"{name}: '{key}' of shape {dataset.shape} is over the limit of {MOST_VALUES:,} values")
    return dataset[()]


def _numbers(source: object, what: str, values: Any, dtype: type) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            array: np.ndarray = np.asarray(values, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise HistoflowError(f"{source}: {what} must be rows of numbers, all of one length") from error
    if not np.isfinite(array).all():
        raise HistoflowError(f"{source}: {what} hold NaN or infinite values")
    return array
