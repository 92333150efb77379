"""Taking a batch of slides through the two stages, and writing their rows and maps."""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from histoflow.errors import HistoflowError, PartialFailureError, batch_failure
from histoflow.files import atomic_write, digest_of
from histoflow.inference.til_index import til_row
from histoflow.inference.til_model import Scan, TilModel
from histoflow.progress import progress_bar, say
from histoflow.reports.files import write_csv
from histoflow.reports.heatmaps import Canvas
from histoflow.reports.til_plots import save_til_map
from histoflow.slides.identity import file_stamp
from histoflow.slides.slide import Slide
from histoflow.slides.tiling import read_overview
from histoflow.slides.tissue import MASK_VERSION
from histoflow.tracking.models import Located
from histoflow.workflows.inputs import report_exclusions
from histoflow.workflows.options import Result
from histoflow.workflows.slide_batch import SlideBatch
from histoflow.workflows.til_agreement import TABLES, Standards

_MAP_PX = 600
_PATIENTS = "patients.csv"


def run_til(model: TilModel, located: Located, batch: SlideBatch, standards: Standards, out: Path) -> Result:
    folder, excluded, started = (
        out.with_name(f"{out.stem}-details"),
        report_exclusions(batch.excluded),
        time.perf_counter(),
    )
    if batch.table and batch.table.path.resolve() in [(folder / name).resolve() for name in (_PATIENTS, *TABLES)]:
        raise HistoflowError(f"--out {out} would overwrite the table {batch.table.path}; choose another file")
    folder.mkdir(parents=True, exist_ok=True)
    scans, failures = {}, {}
    for number, (slide, path) in enumerate(batch.files.items(), 1):
        label = f"[{number}/{len(batch.files)}] {slide}"
        try:
            scans[slide] = _scan(model, located, path, batch.scale(slide, path), folder / "slides" / slide, label)
        except HistoflowError as error:
            failures[slide] = str(error)
        if len(batch.files) > 1:
            say(f"{label}: {failures.get(slide, 'done')}")
    stamp = {"model_id": located.model_id}
    # Without a table the patient is not known, and must not be given as the slide's own name.
    rows = [
        {"slide_id": slide} | ({"patient_id": patient} if batch.table else {}) | til_row(model, [scans[slide]]) | stamp
        for patient, slides in batch.patients.items()
        for slide in slides
        if slide in scans
    ]
    patients = [
        {"patient_id": patient, "slides": len(slides)} | til_row(model, [scans[slide] for slide in slides]) | stamp
        for patient, slides in batch.patients.items()
        if scans.keys() >= set(slides)
    ]
    (folder / _PATIENTS).unlink(missing_ok=True)
    if rows:
        write_csv(out, rows)
    if batch.table and patients:
        write_csv(folder / _PATIENTS, patients)
    result: Result = {"model_uri": located.pinned_uri, "slides": rows, "patients": patients if batch.table else []}
    result |= standards.compared(patients, scans, folder) | {"failed": failures, "excluded": excluded}
    result |= {
        "seconds": round(time.perf_counter() - started, 2),
        "out": str(out) if rows else None,
        "details": str(folder),
    }
    if failures:
        raise PartialFailureError(batch_failure(list(failures.values()), len(batch.files), "slides"), result)
    return result


def _scan(model: TilModel, located: Located, path: Path, mpp: float | None, folder: Path, label: str) -> Scan:
    """The stored scan goes last, because it marks the slide as finished."""
    key = digest_of([located.model_id, str(path.resolve()), file_stamp(path), mpp, MASK_VERSION])
    stored = folder / "scan.safetensors"
    with suppress(OSError, SafetensorError), safe_open(stored, "np") as file:
        if file.metadata() == {"key": key}:
            return Scan(**load_file(stored))
    for name in (stored.name, "til.png", "tiles.geojson"):
        (folder / name).unlink(missing_ok=True)
    with progress_bar(label) as report:
        scan = model.scan(path, mpp, report)
    row = til_row(model, [scan])
    index = "undefined, with no lesion tile" if row["til_index"] is None else f"{row['til_index']:.1f}"
    with Slide(path, mpp) as slide:
        canvas = Canvas(*read_overview(slide, max(slide.width, slide.height) / _MAP_PX), float(scan.side[0]))
        save_til_map(model, scan, canvas, slide.scanned_corner, f"{folder.name}: TIL index {index}", folder)
    with atomic_write(stored) as temporary:
        save_file({name: np.ascontiguousarray(own) for name, own in scan._asdict().items()}, temporary, {"key": key})
    return scan
