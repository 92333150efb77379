"""The blur and stain check's measures on real tissue, and on blurred and faded copies of it."""

from collections.abc import Callable, Iterator

import numpy as np
import openslide
from PIL import Image, ImageFilter

from benchmarks.common import DATA
from histoflow.slides.quality import darkness, sharpness, stain_strengths


def patch_sets() -> Iterator[tuple[str, list[Image.Image]]]:
    for path in sorted(DATA.glob("slides/*.svs")):
        slide = openslide.OpenSlide(path)
        xs, ys = (range(0, length - 256, 256) for length in slide.dimensions)
        patches = (slide.read_region((x, y), 0, (256, 256)).convert("RGB") for x in xs for y in ys)
        yield path.stem, [patch for patch in patches if (np.min(patch, axis=2) < 200).mean() > 0.5]
    for name in ("crc-val-he-7k", "lc25000-lung-768", "seed-gastric"):
        for folder in sorted(DATA.glob(f"patches/{name}/*/")):
            yield f"{name}/{folder.name}", [Image.open(path).convert("RGB") for path in sorted(folder.iterdir())]


def median(measure: Callable, patches: list[Image.Image], blur_px: int = 0, density: float = 1) -> np.ndarray:
    blurred = (np.asarray(patch.filter(ImageFilter.GaussianBlur(blur_px)).reduce(2)) for patch in patches)
    return np.median(
        [measure((243 * (each / 243) ** density).round().clip(0, 255).astype(np.uint8)) for each in blurred], 0
    )


def main() -> None:
    print("sharpness at blurs of 0, 1 and 2 microns; darkness at densities of 1, 1/2 and 1/4; haematoxylin and eosin")
    for name, patches in patch_sets():
        figures = [median(sharpness, patches, blur_px) for blur_px in (0, 2, 4)]
        figures += [median(darkness, patches, density=density) for density in (1, 0.5, 0.25)]
        print(f"{name:28}", *(f"{figure:.2f}" for figure in (*figures, *median(stain_strengths, patches))))


if __name__ == "__main__":
    main()
