"""`extract` on slides of other kinds than it was tuned on, as a share of its speed on a plain one. All are mosaics.

python -m benchmarks.slide_kinds [--backbone resnet50]
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import openslide
import tifffile
from PIL import Image

import histoflow
from benchmarks.common import DATA, mosaics
from histoflow.slides.synthetic import GLASS, write_slide

SIDE = 5120


def mosaic(name: str, side: int, *options: object) -> Path:
    return next(mosaics("speed", Path(name), "--size", side, side, *options).iterdir())


def make_slides() -> dict[str, Path]:
    plain = mosaic("plain", SIDE)
    image = openslide.OpenSlide(plain).read_region((0, 0), 0, (SIDE, SIDE)).convert("RGB")
    with tifffile.TiffWriter("jpeg2000.svs") as tiff:
        header = {"description": f"Aperio Image Library v12.0.0\n{SIDE}x{SIDE} mosaic|MPP = 0.5", "metadata": None}
        for level in (image, image.reduce(4)):
            tiff.write(np.asarray(level), tile=(240, 240), compression=33005, compressionargs={"level": 35}, **header)
    sparse = Image.new("RGB", (4 * SIDE, 3 * SIDE), GLASS)
    for core in range(4):
        sparse.paste(image.crop((0, 1000 * core, SIDE, 1000 * core + 900)), (3500 * core + 900, 3300 * core + 1000))
    write_slide(Path("sparse.svs"), sparse, 0.5, downsamples=(1, 4, 16))
    for number, (x, y) in enumerate(np.random.default_rng(0).integers(SIDE - 512, size=(200, 2)).tolist()):
        write_slide(Path(f"tiny/{number}.svs"), image.crop((x, y, x + 512, y + 512)), 0.5)
    return {
        "plain": plain,
        "file tiles of 240 px": mosaic("240", SIDE, "--block", 240),
        "file tiles of 1,024 px": mosaic("1024", SIDE, "--block", 1024),
        "JPEG 2000": Path("jpeg2000.svs"),
        "a 40x scan": mosaic("40x", 2 * SIDE, "--mpp", 0.25),
        "sparse biopsy cores": Path("sparse.svs"),
        "200 slides of one tile": Path("tiny"),
    }


def main(backbone: str) -> None:
    slides, tiles, rates = make_slides(), {}, {}
    detector = histoflow.train_tiles(DATA / "patches/lc25000-lung-768", model=backbone, positive="lung_n")["model_uri"]
    jobs = {name: (path, {}) for name, path in slides.items()}
    jobs |= {"with Macenko": (slides["plain"], {"stain": "macenko"})}
    jobs |= {"with a detector": (slides["plain"], {"detector": detector})}
    for number, (name, (path, options)) in enumerate(jobs.items()):
        found = histoflow.extract(path, out=str(number), backbone=backbone, **options)
        tiles[name] = tiles["plain"] if "detector" in options else found["tiles"]  # a detector sees every tile
        rates[name] = tiles[name] / found["seconds"]
        print(
            f"{name}: {tiles[name]} tiles, {rates[name]:.1f} a second, {rates[name] / rates['plain']:.0%}", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    with tempfile.TemporaryDirectory() as temporary, contextlib.chdir(temporary):
        main(parser.parse_args().backbone)
