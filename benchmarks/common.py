"""Inputs and timers that the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

DATA = Path(os.environ.get("HISTOFLOW_TEST_DATA", Path(__file__).parents[2] / "shared/data")).absolute()
HISTOFLOW = (sys.executable, "-m", "histoflow")


class Measured(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def mosaics(kind: str, folder: Path, *options: object) -> Path:
    """Slides of real tiles in a synthetic arrangement, made once."""
    if not (folder / "slides").exists():
        tool = DATA.parent / "tools/make_mosaics.py"
        subprocess.run([sys.executable, tool, kind, folder, *map(str, options)], check=True)
    return folder / "slides"


def measure(*command: object, cwd: Path | None = None) -> Measured:
    """Wall time and peak resident memory of a whole process."""
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return Measured(time.perf_counter() - started, usage.ru_maxrss / 2**20, output)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def synthetic_cohort(folder: Path, patients: int, tiles: int, width: int) -> tuple[Path, Path]:
    """Random bags with a weak signal, and their table."""
    rng = np.random.default_rng(0)
    (folder / "bags").mkdir(parents=True)
    for number in range(patients):
        features = rng.standard_normal((tiles, width), np.float32)
        features[:, 0] += number % 2
        with h5py.File(folder / f"bags/{folder.name}{number}.h5", "w") as file:
            file.update(features=features, coords=512 * np.stack(np.divmod(np.arange(tiles), 200), axis=1))
    rows = "".join(f"{folder.name}{number},{number % 2}\n" for number in range(patients))
    (folder / "table.csv").write_text(f"slide_id,label\n{rows}")
    return folder / "table.csv", folder / "bags"
