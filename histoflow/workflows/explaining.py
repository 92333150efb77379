"""Writing each slide's maps and tables, and gathering the review tiles."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from histoflow.cohorts.labels import label_key
from histoflow.errors import HistoflowError
from histoflow.features.bags import Bag
from histoflow.inference.explanation import Explanation, explain_patient
from histoflow.inference.model import Model
from histoflow.inference.predictions import class_numbers
from histoflow.reports.files import write_csv
from histoflow.reports.gallery import REVIEW_SIDE_PX, ReviewTile, review_tile, save_review
from histoflow.reports.heatmaps import (
    LONGEST_SIDE_PX,
    Canvas,
    Layer,
    blank_canvas,
    percentiles,
    save_geojson,
    save_panels,
)
from histoflow.slides.slide import Slide
from histoflow.slides.tiling import Tiling, read_overview, read_tile
from histoflow.tracking.models import Located
from histoflow.workflows.cases import Cases, LoadedSlide, load_slide
from histoflow.workflows.options import Result
from histoflow.workflows.prediction import predict_patients


@dataclass(frozen=True)
class _SlideView:
    """One slide's part of a patient's explanation."""

    id: str
    loaded: LoadedSlide
    explanation: Explanation
    rows: slice

    @property
    def bag(self) -> Bag:
        return next(iter(self.loaded.bags.values()))


def run_explanation(model: Model, located: Located, cases: Cases, show: str | None, out: Path) -> Result:
    classes, labels = model.config.classes, cases.labels(model.config.target) or {}
    shown = int(class_numbers([show], classes, "--show")[0]) if show else None
    review: list[ReviewTile] = []
    scales: dict[str, float] = {}

    def explain_one(patient: str) -> np.ndarray:
        loaded = [load_slide(model, cases, slide) for slide in cases.patients[patient]]
        found = explain_patient(model, [each.bags for each in loaded], shown, patient)
        predicted = classes[found.predicted]
        chance = f"P({classes[found.shown]}) = {found.probabilities[found.shown]:.3f}"
        title = f"predicted {model.config.target}: {predicted}; {chance}"
        # As in the paper, a patient known to be wrongly predicted gives no review tiles.
        reviewed = label_key(labels.get(patient, predicted)) == label_key(predicted)
        for slide_id, each, rows in zip(cases.patients[patient], loaded, found.slices, strict=True):
            view = _SlideView(slide_id, each, found, rows)
            _write_table(view, classes, out / slide_id / "tiles.csv")
            if view.bag.coords is None:
                continue
            # The scale plays no part in drawing, and a slide given with its bag may not state one.
            with Slide(each.image, 1.0) if each.image else nullcontext() as slide:
                canvas = _canvas(view, slide)
                _write_maps(view, canvas, slide, classes[found.shown], f"{slide_id}, {title}", out / slide_id)
                scales[slide_id] = canvas.downsample
                if slide and reviewed:
                    review.extend(
                        _review_tiles(
                            view, canvas, slide, group=predicted, patient_id=patient, confirmed=patient in labels
                        )
                    )
        return found.probabilities

    def finish() -> Result:
        if review:
            save_review(review, out)
        return {"out": str(out), "review_tiles": len(review), "map_downsamples": scales}

    return predict_patients(model, located, cases, explain_one, out / "predictions.csv", finish)


def _write_table(view: _SlideView, classes: list[str], path: Path) -> None:
    found, coords = view.explanation, view.bag.coords
    columns = {"tile": np.arange(len(view.bag.features))}
    if coords is not None:
        columns |= {"x": coords[:, 0].round().astype(int), "y": coords[:, 1].round().astype(int)}
    columns |= {"attention": found.attention[view.rows]}
    columns |= {f"score_{name}": found.scores[view.rows, number] for number, name in enumerate(classes)}
    write_csv(
        path,
        [
            dict(zip(columns, row, strict=True))
            for row in zip(*(each.tolist() for each in columns.values()), strict=True)
        ],
    )


def _canvas(view: _SlideView, slide: Slide | None) -> Canvas:
    coords = np.asarray(view.bag.coords)
    side = float(view.bag.origin.get("tile_side_level0") or _grid_step(coords))
    if slide is None:
        return blank_canvas(coords, side)
    if (coords >= (slide.width, slide.height)).any() or not view.loaded.is_of_image():
        raise HistoflowError(f"{slide.path}: the bag given with it was made from another slide")
    return Canvas(*read_overview(slide, max(slide.width, slide.height) / LONGEST_SIDE_PX), side)


def _write_maps(view: _SlideView, canvas: Canvas, slide: Slide | None, shown: str, title: str, folder: Path) -> None:
    found, coords, extracted = view.explanation, np.asarray(view.bag.coords), view.loaded.extracted
    attention, scores = found.attention[view.rows], found.scores[view.rows, found.shown]
    ranks = percentiles(found.attention)[view.rows]
    detector = view.bag.recipe.detector if view.bag.recipe else None
    if detector and extracted and extracted.detected is not None:
        legend = f"P({detector.kept_class}); kept from {detector.threshold:.3g}"
        tumour = Layer("Tumour map", legend, extracted.tissue.coords, extracted.detected, "Greens")
    else:
        heading = "Tumour map" if detector else "Tiles used (no tumour detector)"
        tumour = Layer(heading, "1: in the bag", coords, np.ones(len(coords)), "Greens")
    layers = {
        "tumour": tumour,
        "attention": Layer("Attention map", "rank among the patient's tiles", coords, ranks, "inferno"),
        "score": Layer("Score map", f"P({shown}) of the tile alone", coords, scores, "RdBu_r"),
    }
    save_panels(canvas, layers, title, folder)
    measurements = {"attention": attention, "attention rank": ranks, f"score {shown}": scores}
    save_geojson(folder / "tiles.geojson", coords - (slide.scanned_corner if slide else 0), canvas.side, measurements)


def _review_tiles(view: _SlideView, canvas: Canvas, slide: Slide, **key: object) -> Iterator[ReviewTile]:
    found, coords, side = view.explanation, np.asarray(view.bag.coords).astype(int), round(canvas.side)
    tiling = Tiling.of(slide, coords, side, REVIEW_SIDE_PX)
    for row in found.review_tiles().tolist():
        if view.rows.start <= row < view.rows.stop:
            x, y = corner = coords[row - view.rows.start]
            values = {"attention": float(found.attention[row]), "score": float(found.scores[row, found.shown])}
            yield review_tile(read_tile(slide, tiling, corner), **key, slide_id=view.id, x=int(x), y=int(y), **values)


def _grid_step(coords: np.ndarray) -> float:
    """Other tools' bags may not state the tile's side; the commonest step between neighbours in a row is it."""
    steps = [np.diff(coords[np.lexsort(coords.T[order])], axis=0)[:, order] for order in ([0, 1], [1, 0])]
    along = np.concatenate([step[(step[:, 1] == 0) & (step[:, 0] > 0), 0] for step in steps])
    if not len(along):
        raise HistoflowError("the bag does not state its tiles' size, and has too few tiles to show it")
    values, counts = np.unique(along, return_counts=True)
    return float(values[counts.argmax()])
