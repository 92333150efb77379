"""Harrell's C-index under many weightings of the same patients at once, as in `metrics`."""

import numpy as np

from histoflow.stats.metrics import ratio


def concordance(times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the pairs in which one patient is known to fail first, the share in which that one has the higher risk.

    Tied risks count as half. Each pair is met once, at the highest bit in which the two ranks in time differ, so the
    work is n log n and not a matrix of all pairs.
    """
    # Someone censored at the time of an event outlasts it; two events at one time are not compared.
    ranks = np.unique(2 * np.unique(times, return_inverse=True)[1] + ~events, return_inverse=True)[1]
    levels, count = np.unique(risks, return_inverse=True)[1], len(times)
    agreeing, pairs = np.zeros((2, len(weights)))
    for bit in range(int(ranks.max()).bit_length()):
        is_later, starts = (ranks >> bit) % 2 == 1, (ranks >> (bit + 1)) * count
        keys, earlier = starts + levels, events & ~is_later
        later = np.flatnonzero(is_later)[np.argsort(keys[is_later])]
        running = np.pad(np.cumsum(weights[:, later], axis=1), ((0, 0), (1, 0)))
        first, below, through, last = (
            running[:, np.searchsorted(keys[later], edge[earlier])] for edge in (starts, keys, keys + 1, starts + count)
        )
        agreeing += (weights[:, earlier] * ((below + through) / 2 - first)).sum(axis=1)
        pairs += (weights[:, earlier] * (last - first)).sum(axis=1)
    return ratio(agreeing, pairs)
