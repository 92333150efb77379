"""The review page in Chromium: the wait for a result whose features exist, and for the viewer's tiles.

python -m benchmarks.review [--size 20000]
"""

import argparse
import contextlib
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import histoflow
from benchmarks.common import HISTOFLOW, mosaics, spread

TILE_TIMES = """performance.getEntriesByType("resource")
    .filter((each) => /\\/\\d+\\/\\d+\\/\\d+$/.test(each.name)).map((each) => each.duration)"""


def prepare(size: int) -> None:
    """Tiles of 224 px make as many features as a foundation model would; the small backbone only saves time."""
    shutil.move(
        next(mosaics("speed", Path("speed"), "--size", size, size).iterdir()),
        mosaics("lung", Path("lung")) / "large.svs",
    )
    slides = ["lung/slides/large.svs", *sorted(Path("lung/slides").glob("lung-0*"))]
    histoflow.extract(slides, out="bags", backbone="resnet18", tile_px=224, input_px=32)
    histoflow.train("lung/slides.csv", features="bags", target="subtype", model="deeppmd", set="max_epochs=1", name="m")


def visit(address: str) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": 1440, "height": 900}
        )
        page.goto(address)
        page.evaluate("performance.setResourceTimingBufferSize(100000)")
        waits = []
        for _ in range(5):
            page.fill("#picked", "large.svs")
            before, started = page.url, time.perf_counter()
            page.click("#analyse")
            page.wait_for_function(
                "(url) => location.href !== url && document.querySelector('aside:not([hidden]) .headline')", arg=before
            )
            waits.append(1000 * (time.perf_counter() - started))
            page.wait_for_timeout(1500)
        print(f"{page.inner_text('.facts dd:last-of-type')} tiles; from the click to the result: {spread(waits)} ms")
        for top in page.locator("#top button").all():
            top.click()
            page.wait_for_timeout(1500)
        times = page.evaluate(TILE_TIMES)
    median, slow = np.percentile(times, [50, 95])
    print(f"{len(times)} viewer tiles: median {median:.0f} ms, 95th percentile {slow:.0f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=20_000)
    size = parser.parse_args().size
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        prepare(size)
        command = [*HISTOFLOW, "review", "--slides", "lung/slides", "--features", "bags", "--port", "0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as server:
            try:
                visit(server.stderr.readline().split()[5].rstrip(";"))
            finally:
                server.terminate()
