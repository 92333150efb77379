"""Inputs and timers that the benchmarks share."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

DATA = Path(os.environ.get("HISTOFLOW_TEST_DATA", Path(__file__).parents[2] / "shared/data")).absolute()
PEERS = Path(__file__).absolute().parents[1] / ".peers/bin/python"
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


def peer(name: str, *arguments: object) -> tuple[Measured, dict]:
    """One of the scripts in peers/, in the environment that `make bench` installs."""
    run = measure(PEERS, Path(__file__).parent / f"peers/run_{name}.py", *arguments)
    return run, json.loads(run.output.splitlines()[-1])


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def alternating(runs: Mapping[str, Callable[[], float]], repeats: int, unit: str) -> dict[str, float]:
    """Each in turn, so that a machine whose speed drifts treats all alike. Prints and returns the medians."""
    rounds = [[run() for run in runs.values()] for _ in range(repeats)]
    found = dict(zip(runs, zip(*rounds, strict=True), strict=True))
    for name, values in found.items():
        print(f"  {name}: {spread(values)} {unit}", flush=True)
    return {name: statistics.median(values) for name, values in found.items()}


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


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
