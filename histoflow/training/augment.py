"""The CTMIL paper's tile augmentation: flips, rotations and colour jitter."""

import numpy as np
from torch import Tensor
from torchvision.transforms.v2 import functional

_JITTER = 0.2
_HUE_JITTER = 0.04


def augmented(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    """uint8 (1, 3, h, h), in and out. Rotations are by quarter turns, which leave no empty corners."""
    pixels = pixels.rot90(int(rng.integers(4)), (2, 3))
    pixels = pixels.flip(3) if rng.random() < 0.5 else pixels
    for adjust in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
        pixels = adjust(pixels, rng.uniform(1 - _JITTER, 1 + _JITTER))
    return functional.adjust_hue(pixels, rng.uniform(-_HUE_JITTER, _HUE_JITTER))
