"""Which pixels of a brightfield overview are tissue."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from histoflow.slides.ink import green_pen, other_pens
from histoflow.slides.morphology import grown, shrunk, without_specks

MASK_VERSION = 2

_LEAST_PINK = 0.03
_LEAST_CHROMA = 0.06
_LEAST_DARKNESS = 0.05
_BLACK = 50
_GRAIN_PX = 7
_FAT_FIELD_PX = 19
_LEAST_FAT_PINK = 0.004
_LEAST_FAT_ROUGHNESS = 0.005


class Masks(NamedTuple):
    tissue: np.ndarray
    doubtful: np.ndarray
    """Left out of `tissue` for having a pen's colour, though a closer look may show cells."""


def find_tissue(overview: np.ndarray) -> Masks:
    """In an RGB overview at about 16 microns a pixel.

    Stain has colour; glass, dust, shadows and coverslip edges are grey. The limits are fixed and not found by Otsu's
    method, which splits the tissue itself in two when a slide has no glass, and drops pale tissue beside dark.
    """
    glass = _glass_colour(overview)
    red, green, blue = (overview[..., channel].astype(np.float32) / glass[channel] for channel in range(3))
    brightest, darkest = np.maximum(np.maximum(red, green), blue), np.minimum(np.minimum(red, green), blue)
    # The darker a grey edge or shadow is, the stronger its tint.
    tint = 0.06 * (1 - darkest)
    # A lone pink pixel is the scanner's noise.
    pink = (red - green > _LEAST_PINK + tint) & (ndimage.uniform_filter(red - green, 3) > 0.6 * _LEAST_PINK)
    coloured = pink | (brightest - darkest > _LEAST_CHROMA + tint)
    stained = coloured & (darkest < 1 - _LEAST_DARKNESS) & (brightest > _BLACK / 255)
    ink, doubtful = grown(green_pen(red, green, blue), 2), grown(other_pens(red, green, blue), 2)
    light = (darkest > 0.85) & ~grown(ink | doubtful, 3)
    grain = _pink_grain(red, green, blue, light & ~grown(stained, 1))
    # Fat is a wide field of that grain, with or without stained walls in it. A smudge is small.
    grainy = _local_share(grain)
    fat = light & ((grainy > 0.35) | ((grainy > 0.08) & (grainy + _local_share(stained) > 0.6)))
    found = (stained | fat) & ~ink
    return Masks(_tidied(found & ~doubtful), _tidied(found & doubtful))


def is_brightfield(overview: np.ndarray) -> bool:
    """Fluorescence is signal on black, with no lit glass anywhere."""
    channels = overview[::2, ::2].transpose(2, 0, 1)
    is_black, is_lit = reduce(np.maximum, channels) < _BLACK, reduce(np.minimum, channels) > 180
    return bool(is_black.mean() < 0.5 or is_lit.mean() > 0.01)


def _glass_colour(overview: np.ndarray) -> np.ndarray:
    """The scanner's white, which is often tinted; neutral if no glass is in view."""
    pixels = overview[::2, ::2].reshape(-1, 3)
    darkest, brightest = reduce(np.minimum, pixels.T), reduce(np.maximum, pixels.T)
    glass = pixels[(darkest > 190) & (darkest < 255) & (brightest - darkest < 20)]  # pure white is unscanned
    if len(glass) < 0.02 * len(pixels):
        return np.full(3, 245, np.float32)
    lighter_half = glass[glass[:, 1] >= np.median(glass[:, 1])]
    return np.median(lighter_half, axis=0).astype(np.float32)


def _pink_grain(red: np.ndarray, green: np.ndarray, blue: np.ndarray, clear: np.ndarray) -> np.ndarray:
    """Fat's walls are thinner than a pixel, and leave a faint pink grain. Tinted glass is even, and dirt is grey."""

    def nearby(values: np.ndarray) -> np.ndarray:
        """Over the clear pixels only, or every piece of tissue would get a halo."""
        return ndimage.uniform_filter(values * clear, _GRAIN_PX)

    share, pink = nearby(np.ones_like(red)), nearby(red - green)
    roughness = nearby(np.minimum(abs(green - ndimage.uniform_filter(green, 3)), 3 * _LEAST_FAT_ROUGHNESS))
    is_pink = (pink > _LEAST_FAT_PINK * share) & (pink > 0.75 * nearby(blue - green))
    return clear & is_pink & (roughness > _LEAST_FAT_ROUGHNESS * share)


def _local_share(mask: np.ndarray) -> np.ndarray:
    return ndimage.uniform_filter(mask.astype(np.float32), _FAT_FIELD_PX, mode="constant")


def _tidied(mask: np.ndarray) -> np.ndarray:
    """Gaps are closed, then specks dropped. The margin keeps tissue near the edge from being joined to it."""
    closed = shrunk(grown(np.pad(mask, 3, mode="edge"), 2, corners=False), 2, corners=False)
    return without_specks(closed, corners=False)[3:-3, 3:-3]
