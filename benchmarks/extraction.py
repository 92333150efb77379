"""`extract` beside a plain float32 OpenSlide and DataLoader pipeline, alternating in one run.

python -m benchmarks.extraction [--slide FILE] [--size 10240] [--repeats 3]
python -m benchmarks.extraction --memory --size 50000
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import openslide
import timm
import torch
from torchvision import transforms

from benchmarks.common import HISTOFLOW, measure, mosaics, spread

PLAIN_BATCH_SIZE = 32


class PlainTiles(torch.utils.data.Dataset):
    def __init__(self, path: Path, coords: np.ndarray, side: int) -> None:
        self.slide, self.coords, self.side = openslide.OpenSlide(path), coords, side
        normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
        self.transform = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), normalise])

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, index: int) -> torch.Tensor:
        corner = tuple(self.coords[index].tolist())
        return self.transform(self.slide.read_region(corner, 0, (self.side, self.side)).convert("RGB"))


def plain(path: Path, coords: np.ndarray, side: int, batch_size: int) -> tuple[float, np.ndarray]:
    """It is given the tiles' places and writes nothing; `extract` is also timed for its tissue mask and its files."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval().to(device)
    started = time.perf_counter()
    loader = torch.utils.data.DataLoader(
        PlainTiles(path, coords, side), batch_size, num_workers=torch.get_num_threads()
    )
    with torch.inference_mode():
        features = torch.cat([network(batch.to(device)).cpu() for batch in loader]).numpy()
    return time.perf_counter() - started, features


def ours(path: Path, *options: object) -> dict:
    with tempfile.TemporaryDirectory() as out:
        run = measure(*HISTOFLOW, "extract", path, "--out", out, "--json", *options)
        with h5py.File(Path(out) / f"{path.stem}.h5") as bag:
            arrays = {name: bag[name][:] for name in ("features", "coords")}
            return json.loads(run.output) | arrays | dict(bag.attrs) | {"run": run}


def least_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(torch.cosine_similarity(torch.from_numpy(first), torch.from_numpy(second)).min())


def compare(path: Path, repeats: int, plain_batch_size: int) -> None:
    our_rates, plain_rates = [], []
    for _ in range(repeats):
        result = ours(path)
        seconds, reference = plain(path, result["coords"], int(result["tile_side_level0"]), plain_batch_size)
        our_rates.append(result["tiles"] / result["seconds"])
        plain_rates.append(result["tiles"] / seconds)
    print(f"{path.name}: {result['tiles']} tiles, {torch.get_num_threads()} cores")
    print(f"plain, float32, batch {plain_batch_size}: {spread(plain_rates)} tiles/s")
    print(f"extract, {result['precision']}: {spread(our_rates)} tiles/s")
    print(f"ratio: {statistics.median(our_rates) / statistics.median(plain_rates):.2f}")
    print(f"extract's start-up, not counted above: {result['run'].seconds - result['seconds']:.1f} s")
    print(f"least cosine to plain: {least_cosine(result['features'], reference):.4f}")
    other = ours(path, "--batch-size", 3, "--workers", 3)
    print(f"least cosine to batch 3 with 3 workers: {least_cosine(result['features'], other['features']):.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--slide", type=Path, help="default: a mosaic of --size pixels a side")
    parser.add_argument("--size", type=int, default=10240)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plain-batch-size", type=int, default=PLAIN_BATCH_SIZE)
    parser.add_argument("--memory", action="store_true", help="run extract alone and report its peak memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.slide or next(mosaics("speed", Path(folder), "--size", *[arguments.size] * 2).iterdir())
        if arguments.memory:
            result = ours(path)
            rate = result["tiles"] / result["seconds"]
            print(f"{result['tiles']} tiles, {rate:.1f} tiles/s, peak memory {result['run'].peak_gb:.2f} GB")
        else:
            compare(path, arguments.repeats, arguments.plain_batch_size)


if __name__ == "__main__":
    main()
