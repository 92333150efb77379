"""Reading prediction files back, whoever has saved them since."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from histoflow.cohorts.labels import label_key, order_classes, tidy_labels
from histoflow.cohorts.sheets import Sheet, column_key, read_sheet
from histoflow.errors import HistoflowError, listed
from histoflow.inference.predictions import Predictions, class_numbers


def read_predictions(path: Path, target: str) -> Predictions:
    """The labelled rows, in ID order. Of two classes, the positive one's column is enough."""
    sheet = read_sheet(path, ("patient_id", "slide_id", "tile"))
    id_column = next(name for name in ("tile", "patient_id", "slide_id") if sheet.has(name))
    ids, labels = sheet.column(id_column), tidy_labels(sheet.column(target))
    scores = {name: _numbers(sheet, title) for title in sheet.header if (name := _class_of(title, target))}
    if not scores:
        raise HistoflowError(f"{path}: no column named {target}_prob_<class>")
    if len(scores) == 1:
        ((positive, values),) = scores.items()
        others = {label for label in labels if label and label_key(label) != label_key(positive)}
        scores = {(order_classes(others) or ["other"])[0]: 1 - values} | scores
    table = np.stack(list(scores.values()), axis=1)
    places: dict[str, int] = {}
    for place in (place for place, label in enumerate(labels) if label):
        if not ids[place] or np.isnan(table[place]).any():
            raise HistoflowError(f"{path}: line {sheet.lines[place][0]} has a label but no {id_column} or probability")
        earlier = places.setdefault(ids[place], place)
        if labels[earlier] != labels[place] or (table[earlier] != table[place]).any():
            raise HistoflowError(f"{path}: {ids[place]} has several different rows; give one row a patient")
    if not places:
        raise HistoflowError(f"{path}: no row has a value in '{target}'")
    owners = sheet.column("group") if id_column == "tile" and sheet.has("group") else ids
    found = Predictions(target, list(scores), 0.5, owners, table, labels, {"id": ids}).subset(
        [places[i] for i in sorted(places)]
    )
    class_numbers(found.labels or [], found.classes, f"{path}: '{target}'")
    return found


def aligned(
    models: Mapping[str, Predictions], *, positive: str | None = None, shared_only: bool = False
) -> dict[str, Predictions]:
    """The same cases and classes, in the same order, in each."""
    (first_name, first), ids = next(iter(models.items())), [set(each.details["id"]) for each in models.values()]
    shared = set.intersection(*ids)
    if not shared or (not shared_only and (unshared := set.union(*ids) - shared)):
        cause = (
            f"{len(unshared)} are not in every file ({listed(sorted(unshared), 3)}); --shared-only drops them"
            if shared
            else "none is in every file"
        )
        raise HistoflowError(f"{listed(models)}: a paired test needs the same patients, but {cause}")
    classes = order_classes(first.classes, positive) if positive else first.classes
    result: dict[str, Predictions] = {}
    for name, each in models.items():
        if sorted(map(label_key, each.classes)) != sorted(map(label_key, first.classes)):
            raise HistoflowError(
                f"{first_name} has the classes {listed(first.classes)}, but {name} has {listed(each.classes)}"
            )
        each = each.subset([place for place, case in enumerate(each.details["id"]) if case in shared])
        columns = class_numbers(classes, each.classes, name)
        result[name] = replace(each, classes=classes, probabilities=each.probabilities[:, columns])
        if differing := list(compress(each.details["id"], result[name].truth != result[first_name].truth)):
            raise HistoflowError(f"{first_name} and {name} give different labels for {listed(differing)}")
    return {name: replace(each, patient_ids=result[first_name].patient_ids) for name, each in result.items()}


def _class_of(title: str, target: str) -> str | None:
    for end in range(len(title) - 1, 0, -1):
        if title[end - 1] in "_ " and column_key(title[:end]) == column_key(f"{target}_prob"):
            return title[end:]
    return None


def _numbers(sheet: Sheet, title: str) -> np.ndarray:
    values = []
    for (number, _), cell in zip(sheet.lines, sheet.column(title), strict=True):
        try:
            value = float(cell.removesuffix("%").replace(",", ".") or "nan") / (100 if cell.endswith("%") else 1)
        except ValueError:
            value = math.inf
        if math.isinf(value):
            raise HistoflowError(f"{sheet.path}: line {number}: {title} '{cell}' is not a number")
        values.append(value)
    return np.array(values)
