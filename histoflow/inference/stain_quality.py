"""The range of stains in the tiles that a model learnt from, against which a slide's are judged."""

from collections.abc import Sequence

import numpy as np

from histoflow.slides.quality import STAINS, Limits

_MARGIN = 0.1


def stain_limits(strengths: Sequence[np.ndarray]) -> Limits:
    """The middle 95% of the tiles, widened by a tenth of the stains' mean strength."""
    low, high = np.percentile(strengths, [2.5, 97.5], axis=0) + _MARGIN * np.mean(strengths) * np.array([[-1], [1]])
    return {name: (float(low[place]), float(high[place])) for place, name in enumerate(STAINS)}
