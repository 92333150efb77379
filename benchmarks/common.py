"""Inputs and timers that the benchmarks share."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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
