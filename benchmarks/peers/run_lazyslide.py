"""LazySlide's feature extraction, in the peers' environment: SLIDE TIMM_MODEL SETTINGS_AS_JSON

Only `feature_extraction` is timed. Its tissue detection, tiling and saving are not, though histoflow's are.
"""

import json
import sys
import time

import lazyslide
import timm
import torch
from torchvision.transforms import v2
from wsidata import open_wsi


class Tuned(torch.nn.Module):
    """LazySlide has no option for channels-last, and its own bfloat16 output cannot be stored."""

    def __init__(self, network: torch.nn.Module, bfloat16: bool) -> None:
        super().__init__()
        self.network, self.bfloat16 = network.to(memory_format=torch.channels_last), bfloat16

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=self.bfloat16):
            return self.network(pixels.contiguous(memory_format=torch.channels_last)).float()


if __name__ == "__main__":
    slide, name, settings = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    network = timm.create_model(name, pretrained=True, num_classes=0, **{"img_size": 224} if "vit" in name else {})
    normalise = v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    transform = v2.Compose([v2.ToImage(), v2.Resize(224), v2.ToDtype(torch.float32, scale=True), normalise])
    model = Tuned(network.eval(), settings.pop("bfloat16", False)) if settings.pop("tuned", False) else network.eval()
    wsi = open_wsi(slide, store=None)
    lazyslide.pp.find_tissues(wsi)
    lazyslide.pp.tile_tissues(wsi, 512, mpp=0.5)

    def extract() -> int:
        options = {"model_name": "m", "transform": transform, "pbar": False, "return_features": True}
        return len(lazyslide.tl.feature_extraction(wsi, model, **options, **settings))

    if settings.pop("compile", False):
        model = torch.compile(model)
        extract()  # compiling counts as start-up
    started = time.perf_counter()
    tiles = extract()
    print(json.dumps({"tiles": tiles, "seconds": time.perf_counter() - started}))
