"""Whether a slide is stained like the tiles that a model learnt from."""

from collections.abc import Sequence

import numpy as np
import torch

from histoflow.slides.deconvolution import stain_amounts

Limits = dict[str, tuple[float, float]]
GOOD = "ok"
_STAINS = "haematoxylin", "eosin"
_LEAST_DENSITY = 0.1
_MARGIN = 0.1


def stain_strengths(tile: np.ndarray) -> np.ndarray:
    """The mean amount of each stain in the tile's stained pixels."""
    amounts = stain_amounts(torch.from_numpy(tile[::4, ::4] / np.float32(255)).permute(2, 0, 1)[None])[0].flatten(1)
    stained = amounts[:, amounts.sum(dim=0) > _LEAST_DENSITY].numpy()
    return stained.sum(axis=1) / max(stained.shape[1], 1)


def stain_limits(strengths: Sequence[np.ndarray]) -> Limits:
    """The middle 95% of the tiles, widened by a tenth of the stains' mean strength."""
    low, high = np.percentile(strengths, [2.5, 97.5], axis=0) + _MARGIN * np.mean(strengths) * np.array([[-1], [1]])
    return {name: (float(low[place]), float(high[place])) for place, name in enumerate(_STAINS)}


def stain_quality(strengths: np.ndarray, limits: Limits) -> str:
    """Of the median tile."""
    faults = [
        f"{'weak' if value < limits[name][0] else 'strong'} {name}"
        for name, value in zip(_STAINS, np.median(strengths, axis=0), strict=True)
        if not limits[name][0] <= value <= limits[name][1]
    ]
    return ", ".join(faults) or GOOD
