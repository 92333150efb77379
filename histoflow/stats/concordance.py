"""Harrell's C-index under many weightings of the same patients at once, as in `metrics`."""

import numpy as np

from histoflow.stats.metrics import pair_weights, ratio


def concordance(times: np.ndarray, events: np.ndarray, risks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Of the pairs in which one patient is known to fail first, the share in which that one has the higher risk.

    Tied risks count as half. Each pair is met once, at the highest bit in which the two ranks in time differ, so the
    work is n log n and not a matrix of all pairs.
    """
    # Someone censored at the time of an event outlasts it; two events at one time are not compared.
    ranks = np.unique(2 * np.unique(times, return_inverse=True)[1] + ~events, return_inverse=True)[1]
    levels, count = np.unique(risks, return_inverse=True)[1], len(times)
    agreeing = np.zeros(len(weights))
    for bit in range(int(ranks.max()).bit_length()):
        starts = (ranks >> (bit + 1)) * count
        order = np.argsort(keys := starts + levels)
        is_later = (ranks[order] >> bit) & 1 == 1
        later, earlier = order[is_later], order[events[order] & ~is_later]
        edges = starts[earlier], keys[earlier], keys[earlier] + 1
        first, below, through = pair_weights(weights, earlier, later, *map(keys[later].searchsorted, edges))
        agreeing += (below + through) / 2 - first
    latest_first, failed = np.argsort(-ranks), np.flatnonzero(events)
    outlasting = count - np.cumsum(np.bincount(ranks))[ranks[failed]]
    return ratio(agreeing, pair_weights(weights, failed, latest_first, outlasting)[0])
