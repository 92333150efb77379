"""A backbone tuned for speed: batch norm folded away, channels last, and half precision where it is faithful."""

import copy
from contextlib import suppress

import numpy as np
import torch
from timm.layers import BatchNormAct2d, ConvNormAct
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.fx.proxy import TraceError
from torch.nn import functional

from histoflow.errors import HistoflowError, one_line
from histoflow.features.backbones import Backbone
from histoflow.hardware import has_fast_bfloat16
from histoflow.slides.synthetic import draw_tissue

LEAST_COSINE = 0.995


class Encoder:
    """Tiles in, features out. `full_precision` keeps float32 on hardware that has a faster type."""

    def __init__(
        self, backbone: Backbone, input_px: int, device: torch.device, *, full_precision: bool = False
    ) -> None:
        self.input_px, self.device = input_px, device
        self._mean = 255 * torch.tensor(backbone.blueprint.mean, device=device).view(3, 1, 1)
        self._std = 255 * torch.tensor(backbone.blueprint.std, device=device).view(3, 1, 1)
        self._network = _fold_batch_norm(copy.deepcopy(backbone.network)).to(device)
        self._network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._dtype = torch.float32
        probe = _probe_tiles(input_px)
        try:
            reference = self(probe)
        except (AssertionError, RuntimeError) as error:
            raise HistoflowError(
                f"backbone '{backbone.name}' cannot take {input_px} px tiles: {one_line(error)}"
            ) from error
        if not full_precision and (device.type == "cuda" or has_fast_bfloat16(device)):
            self._try_half_precision(probe, reference)

    @property
    def precision(self) -> str:
        return str(self._dtype).removeprefix("torch.")

    def __call__(self, tiles: torch.Tensor) -> torch.Tensor:
        """uint8 (n, 3, input_px, input_px) to float32 (n, d) on the CPU."""
        halved = self._dtype != torch.float32
        with torch.inference_mode(), torch.autocast(self.device.type, self._dtype if halved else None, enabled=halved):
            pixels = tiles.to(self.device, memory_format=torch.channels_last, non_blocking=True)
            return self._network(pixels.float().sub_(self._mean).div_(self._std)).float().cpu()

    def _try_half_precision(self, probe: torch.Tensor, reference: torch.Tensor) -> None:
        """Some networks drift badly in 16 bits, so each must first reproduce its float32 features."""
        self._dtype = torch.float16 if self.device.type == "cuda" else torch.bfloat16
        if not functional.cosine_similarity(self(probe), reference).min() >= LEAST_COSINE:
            self._dtype = torch.float32
            return
        for layer in self._network.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(self._dtype)  # once, where autocast would convert on every call


def resized(tiles: torch.Tensor, side: int) -> torch.Tensor:
    """uint8 (n, 3, h, w) to (n, 3, side, side): antialiased bilinear like Pillow's, with no crop."""
    if tiles.shape[-2:] == (side, side):
        return tiles
    return functional.interpolate(tiles, (side, side), mode="bilinear", antialias=True)


def as_tensor(tiles: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2)


def _probe_tiles(side: int) -> torch.Tensor:
    rng = np.random.default_rng(0)
    tiles = [draw_tissue(rng, 512, nucleus_px=size, nuclei_per_megapixel=n) for size, n in ((9, 500), (16, 1900))]
    return resized(as_tensor([np.asarray(tile) for tile in tiles]), side)


def _fold_batch_norm(network: nn.Module) -> nn.Module:
    for block in list(network.modules()):
        if isinstance(block, ConvNormAct) and type(getattr(block, "bn", None)) is BatchNormAct2d:
            block.conv, block.bn = nn.utils.fuse_conv_bn_eval(block.conv, block.bn), block.bn.act
    if any(type(layer) is nn.BatchNorm2d for layer in network.modules()):
        with suppress(TraceError, TypeError):  # a network that cannot be traced runs as it is
            return fuse(network, inplace=True)
    return network
