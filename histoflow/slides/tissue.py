"""Which pixels of a brightfield overview are tissue."""

import numpy as np
from scipy import ndimage

MASK_VERSION = 1

_LEAST_CHROMA = 0.035
_LEAST_DARKNESS = 0.05
_BLACK = 50


def tissue_mask(overview: np.ndarray) -> np.ndarray:
    """True where an RGB overview, at about 16 microns a pixel, shows stained tissue.

    Stain has colour; glass, dust, shadows and coverslip edges are grey. The limits are fixed and not found by Otsu's
    method, which splits the tissue itself in two when a slide has no glass, and drops pale tissue beside dark.
    """
    glass = _glass_colour(overview)
    red, green, blue = (overview[..., channel].astype(np.float32) / glass[channel] for channel in range(3))
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    stained = (brightest - darkest > _LEAST_CHROMA) & (darkest < 1 - _LEAST_DARKNESS) & (brightest > _BLACK / 255)
    mask = stained & ~ndimage.binary_dilation(_is_ink(red, green, blue), iterations=2)
    # Fat is a net of thin walls around clear cells: close it, then drop specks.
    padded = np.pad(mask, 3, mode="edge")
    return ndimage.binary_opening(ndimage.binary_closing(padded, iterations=2))[3:-3, 3:-3]


def is_brightfield(overview: np.ndarray) -> bool:
    """Fluorescence is signal on black, with no lit glass anywhere."""
    sample = overview[::2, ::2]
    return bool((sample.max(axis=2) < _BLACK).mean() < 0.5 or (sample.min(axis=2) > 180).mean() > 0.01)


def _glass_colour(overview: np.ndarray) -> np.ndarray:
    """The scanner's white, which is often tinted; neutral if no glass is in view."""
    pixels = overview[::2, ::2].reshape(-1, 3)
    darkest, brightest = pixels.min(axis=1), pixels.max(axis=1)
    glass = pixels[(darkest > 190) & (darkest < 255) & (brightest - darkest < 20)]  # pure white is unscanned
    if len(glass) < 0.02 * len(pixels):
        return np.full(3, 245, np.float32)
    lighter_half = glass[glass[:, 1] >= np.median(glass[:, 1])]
    return np.median(lighter_half, axis=0).astype(np.float32)


def _is_ink(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Green and blue pen take out far more red than haematoxylin does."""
    return (green - red > 0.12) | ((green - red > 0.04) & (green > blue))
