"""Macenko normalisation of one slide's tiles beside torchstain, the estimate of the slide's stains included.

python -m benchmarks.stain
"""

import time
from collections.abc import Callable

import numpy as np
from PIL import Image
from torchstain.torch.normalizers import TorchMacenkoNormalizer

from benchmarks.common import DATA, spread
from histoflow.features.encoder import as_tensor
from histoflow.slides.stain import Normaliser, estimate_stains, sampled_places

TILES = 200


def milliseconds_a_tile(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started) / TILES


def compare(side: int) -> None:
    images = [
        np.array(Image.open(path).resize((side, side)))
        for path in sorted(DATA.glob("patches/lc25000-lung-768/lung_n/*"))
    ]
    images = (images * TILES)[:TILES]
    tiles, peer = as_tensor(images), TorchMacenkoNormalizer()

    def ours() -> None:
        normalise = Normaliser(estimate_stains(np.stack([images[place][::4, ::4] for place in sampled_places(TILES)])))
        for batch in tiles.split(8):
            normalise(batch)

    def theirs() -> None:
        for tile in tiles:
            peer.normalize(tile, stains=False)

    own, other = zip(*((milliseconds_a_tile(ours), milliseconds_a_tile(theirs)) for _ in range(3)), strict=True)
    ratio = np.median(other) / np.median(own)
    print(f"{side} px, ms a tile: histoflow {spread(own)}, torchstain {spread(other)}; {ratio:.0f}x")


if __name__ == "__main__":
    for side in (224, 512):
        compare(side)
