"""A picture of which tiles were kept."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from histoflow.files import atomic_write
from histoflow.slides.tiling import Tiling

_OUTLINE = (0, 130, 60)


def save_thumbnail(tiling: Tiling, path: Path) -> None:
    overview = Image.fromarray(np.asarray(tiling.overview))
    zoom = min(max(max(overview.size), 640), 2048) / max(overview.size)
    picture = overview.resize((max(1, round(overview.width * zoom)), max(1, round(overview.height * zoom))))
    scale = zoom / tiling.overview_downsample
    draw = ImageDraw.Draw(picture)
    for x, y in tiling.coords.tolist():
        draw.rectangle((x * scale, y * scale, (x + tiling.side) * scale, (y + tiling.side) * scale), outline=_OUTLINE)
    with atomic_write(path) as temporary:
        picture.save(temporary, "JPEG", quality=90, subsampling=0)
