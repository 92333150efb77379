"""Macenko stain normalisation (Macenko et al., 2009), with the stains estimated once for a whole slide."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LIGHT = 240
SAMPLED_TILES = 32
_TRANSPARENT_DENSITY = 0.15
_LEAST_STAINED_PIXELS = 200
_LEAST_DEGREES_APART = 3
_LEAST_STRENGTH = 0.05
_MOST_PIXELS = 500_000


class Stains(NamedTuple):
    haematoxylin: tuple[float, float, float]
    """Optical density of red, green and blue, of unit length."""
    eosin: tuple[float, float, float]
    strengths: tuple[float, float]
    """The 99th percentile of each stain's concentration."""

    @property
    def vectors(self) -> np.ndarray:
        return np.array([self.haematoxylin, self.eosin]).T


# The reference that Macenko implementations share.
REFERENCE = Stains((0.5626, 0.7201, 0.4062), (0.2159, 0.8012, 0.5581), (1.9705, 1.0308))


@dataclass(frozen=True)
class Normaliser:
    """Maps one slide's stains onto the target's. A pixel's result depends on that pixel alone."""

    source: Stains | None
    """None where two stains could not be told apart; tiles then pass unchanged."""
    target: Stains = REFERENCE

    def __call__(self, tiles: Tensor) -> Tensor:
        """uint8 (n, 3, h, w), in and out."""
        if self.source is None:
            return tiles
        # Unmixing, rescaling and remixing are one 3 x 3 matrix on log intensities.
        gains = np.divide(self.target.strengths, self.source.strengths)
        mixing = self.target.vectors * gains @ np.linalg.pinv(self.source.vectors)
        matrix, offset = torch.tensor(mixing.T).float(), torch.tensor(np.log(LIGHT) * (1 - mixing.sum(axis=1))).float()
        pixels = tiles.permute(0, 2, 3, 1)
        result = torch.empty(pixels.shape, dtype=torch.uint8)
        for tile, out in zip(pixels, result, strict=True):  # one at a time stays in the CPU's cache
            logs = tile.reshape(-1, 3).float().add_(1).log_()
            out.view(-1, 3).copy_(torch.addmm(offset, logs, matrix).exp_().clamp_(max=255))
        return result.permute(0, 3, 1, 2)


def estimate_stains(pixels: np.ndarray) -> Stains | None:
    """From uint8 RGB of any shape. None for white, black or one-colour pixels."""
    pixels = pixels.reshape(-1, 3)
    density = -np.log((pixels[:: -(-len(pixels) // _MOST_PIXELS)] + 1.0) / LIGHT)
    stained = density[(density >= _TRANSPARENT_DENSITY).all(axis=1)]
    if len(stained) < _LEAST_STAINED_PIXELS:  # some scanners leave blue so bright that Macenko's rule keeps nothing
        stained = density[density.mean(axis=1) >= _TRANSPARENT_DENSITY]
    if len(stained) < _LEAST_STAINED_PIXELS:
        return None
    plane = np.linalg.eigh(np.cov(stained.T))[1][:, 1:]
    flat = stained @ plane
    centre = np.arctan2(*flat.mean(axis=0)[::-1])
    # Angles are taken from the mean direction, so that the cloud never straddles the jump at 180 degrees.
    angles = (np.arctan2(flat[:, 1], flat[:, 0]) - centre + np.pi) % (2 * np.pi) - np.pi
    extremes = centre + np.percentile(angles, [1, 99])
    if np.degrees(np.ptp(extremes)) < _LEAST_DEGREES_APART:
        return None
    vectors = plane @ np.stack([np.cos(extremes), np.sin(extremes)])
    vectors = vectors[:, np.argsort(-vectors[0])]  # haematoxylin absorbs more red
    strengths = np.percentile(density @ np.linalg.pinv(vectors).T, 99, axis=0)
    if strengths.min() < _LEAST_STRENGTH:
        return None
    return Stains(tuple(vectors[:, 0].tolist()), tuple(vectors[:, 1].tolist()), tuple(strengths.tolist()))


def sampled_places(count: int) -> np.ndarray:
    """Which of a slide's tiles its stains are estimated from: the same ones every time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:SAMPLED_TILES])
