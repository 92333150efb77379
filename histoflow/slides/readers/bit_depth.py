"""From 16-bit samples to 8-bit ones. Cameras of 10, 12 or 14 bits often leave the highest bits unused."""

from collections.abc import Callable

import numpy as np

_SAMPLED_BLOCKS = 48


def used_bits(decode: Callable[[int], np.ndarray | None], blocks: int, stated: int | None = None) -> int:
    """The stated depth if a sample of blocks bears it out. Otherwise the brightest value, which is glass, shows it."""
    numbers = np.random.default_rng(0).permutation(blocks)[:_SAMPLED_BLOCKS].tolist()
    brightest = max((int(block[..., :3].max()) for block in map(decode, numbers) if block is not None), default=0)
    if stated and 8 <= stated < 16 and brightest < 2**stated:
        return stated
    return max(8, brightest.bit_length() + brightest.bit_length() % 2) if brightest else 16


def as_bytes(pixels: np.ndarray, bits: int) -> np.ndarray:
    return pixels if pixels.dtype.itemsize == 1 else np.minimum(pixels >> (bits - 8), 255).astype(np.uint8)
