"""torchstain's Macenko on each of an array's tiles (n, h, w, 3), in the peers' environment: TILES.npy"""

import json
import sys
import time

import numpy as np
import torch
from torchstain.numpy.normalizers import NumpyMacenkoNormalizer
from torchstain.torch.normalizers import TorchMacenkoNormalizer

if __name__ == "__main__":
    tiles, seconds = np.load(sys.argv[1]), {}
    backends = {
        "torch": (TorchMacenkoNormalizer(), torch.from_numpy(tiles).permute(0, 3, 1, 2)),
        "numpy": (NumpyMacenkoNormalizer(), tiles),
    }
    for name, (normaliser, images) in backends.items():
        started = time.perf_counter()
        for image in images:
            normaliser.normalize(image, stains=False)
        seconds[name] = time.perf_counter() - started
    print(json.dumps(seconds))
