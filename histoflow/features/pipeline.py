"""From a slide to its bags. `extract`, `predict` and the served model all come through here."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from histoflow.features.backbones import Backbone
from histoflow.features.bags import Bag, checked_bag
from histoflow.features.encoder import Encoder, as_tensor, resized
from histoflow.features.recipe import Recipe
from histoflow.progress import OnProgress
from histoflow.slides.slide import Slide
from histoflow.slides.tiling import Tiling, plan_tiles, read_tile
from histoflow.slides.tissue import MASK_VERSION

# A small batch stays in a CPU's cache; a GPU needs a large one to be busy.
BATCH_SIZES = {"cpu": 8, "cuda": 64}
_MOST_GPU_FEEDERS = 16
_thread_count_lock = threading.Lock()


class Source(NamedTuple):
    recipe: Recipe
    backbone: Backbone
    full_precision: bool = False


class Extractor:
    """Recipes that cut the same tiles share one decoding of them.

    Each worker thread decodes a batch and runs it through the network, so decoding always overlaps with other
    batches' arithmetic. On a CPU this is faster than spreading one batch over all cores, and no result depends on
    the number of cores.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        device: torch.device,
        *,
        batch_size: int | None = None,
        workers: int | None = None,
    ) -> None:
        self._encoders = {
            recipe.key: Encoder(backbone, recipe.input_px, device, full_precision=full_precision)
            for recipe, backbone, full_precision in sources
        }
        self._batch_size = batch_size or BATCH_SIZES[device.type]
        on_gpu = device.type == "cuda"
        self._workers = workers or (min(os.cpu_count() or 1, _MOST_GPU_FEEDERS) if on_gpu else torch.get_num_threads())
        # One batch at a time bounds the GPU's memory; the other threads decode meanwhile.
        self._device_turn = threading.Lock() if on_gpu else nullcontext()

    def extract(
        self, slide: Slide, recipes: Sequence[Recipe], on_progress: OnProgress | None = None
    ) -> dict[str, tuple[Bag, Tiling]]:
        """Each recipe's bag and tiling, by recipe key."""
        by_tiles: dict[tuple[int, float], list[Recipe]] = defaultdict(list)
        for recipe in recipes:
            by_tiles[recipe.tile_px, recipe.mpp].append(recipe)
        results = {}
        for (tile_px, mpp), group in by_tiles.items():
            tiling = plan_tiles(slide, tile_px=tile_px, mpp=mpp)
            for recipe, features in zip(group, self._encode(slide, tiling, group, on_progress), strict=True):
                results[recipe.key] = self._bag(slide, tiling, recipe, features), tiling
        return results

    def _encode(
        self, slide: Slide, tiling: Tiling, recipes: list[Recipe], on_progress: OnProgress | None
    ) -> list[np.ndarray]:
        encoders = [self._encoders[recipe.key] for recipe in recipes]

        def encode_batch(start: int) -> list[torch.Tensor]:
            corners = tiling.coords[start : start + self._batch_size]
            tiles = as_tensor([read_tile(slide, tiling, corner) for corner in corners])
            inputs = {side: resized(tiles, side) for side in {encoder.input_px for encoder in encoders}}
            with self._device_turn:
                return [encoder(inputs[encoder.input_px]) for encoder in encoders]

        total = len(tiling.coords)
        starts = range(0, total, self._batch_size)
        features: list[np.ndarray] = []
        with single_threaded_workers(self._workers) as pool:
            for start, batch in zip(starts, pool.map(encode_batch, starts), strict=True):
                features = features or [np.empty((total, part.shape[1]), np.float32) for part in batch]
                for whole, part in zip(features, batch, strict=True):
                    whole[start : start + len(part)] = part.numpy()
                if on_progress:
                    on_progress(min(start + self._batch_size, total), total)
        return features

    def _bag(self, slide: Slide, tiling: Tiling, recipe: Recipe, features: np.ndarray) -> Bag:
        origin = {
            "precision": self._encoders[recipe.key].precision,
            "mask_version": MASK_VERSION,
            "slide_mpp": slide.mpp,
            "tile_side_level0": tiling.side,
        }
        return Bag(checked_bag(slide.path, features).features, tiling.coords, recipe, origin)


@contextmanager
def single_threaded_workers(count: int) -> Iterator[ThreadPoolExecutor]:
    """Threads in which torch uses one core each. Torch's count is partly global, so it is put back afterwards."""
    with _thread_count_lock:
        before = torch.get_num_threads()
        pool = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(before)
