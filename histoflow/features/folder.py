"""A feature folder: bags, their thumbnails, and the weights that made them."""

import glob
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import h5py

from histoflow.features.bags import Bag, read_header, write_bag
from histoflow.features.recipe import Recipe, same_recipe
from histoflow.slides.finding import slide_id_of
from histoflow.slides.identity import content_digest, file_stamp
from histoflow.slides.thumbnail import save_thumbnail
from histoflow.slides.tiling import Tiling
from histoflow.slides.tissue import MASK_VERSION


def recipe_file(root: Path, digest: str) -> Path:
    """Where a feature folder, or a model, keeps a network that its recipe names."""
    return root / "recipe" / f"{digest}.safetensors"


@dataclass(frozen=True)
class FeatureFolder:
    root: Path
    recipe: Recipe
    full_precision: bool

    def bag_path(self, slide_id: str) -> Path:
        return self.root / f"{slide_id}.h5"

    def reuse(self, slide: Path, mpp: float | None, outlines: str | None = None) -> bool:
        """Whether the slide has a bag that is up to date. One that was set aside earlier is brought back."""
        slide_id = slide_id_of(slide)
        if self.is_current(self.bag_path(slide_id), slide, mpp, outlines):
            return True
        for earlier in self.root.glob(f"replaced/{glob.escape(slide_id)}.h5.*"):
            if self.is_current(earlier, slide, mpp, outlines):
                self.set_aside(slide_id)
                earlier.replace(self.bag_path(slide_id))
                with suppress(FileNotFoundError):
                    Path(f"{earlier}.jpg").replace(self._thumbnail_path(slide_id))
                return True
        return False

    def tile_count(self, slide_id: str) -> int:
        with h5py.File(self.bag_path(slide_id)) as file:
            return len(file["features"])

    def set_aside(self, slide_id: str) -> Path | None:
        """Move an outdated bag out of use. It may have taken hours, and a forgotten --out should not destroy it."""
        bag, thumbnail = self.bag_path(slide_id), self._thumbnail_path(slide_id)
        if not bag.exists():
            return None
        kept = self.root / "replaced" / f"{bag.name}.{content_digest(bag)[:8]}"
        kept.parent.mkdir(exist_ok=True)
        if thumbnail.exists():
            thumbnail.replace(f"{kept}.jpg")
        return bag.replace(kept)

    def add(self, slide_id: str, bag: Bag, tiling: Tiling, slide_identity: dict[str, str]) -> None:
        save_thumbnail(tiling, self._thumbnail_path(slide_id))
        # The bag goes last, because it marks the slide as finished.
        write_bag(replace(bag, origin=bag.origin | slide_identity), self.bag_path(slide_id))

    def is_current(self, bag: Path, slide: Path, mpp: float | None, outlines: str | None = None) -> bool:
        """Made from this very slide, at this scale, with this recipe and mask, inside the outlines of this digest."""
        recipe, origin = read_header(bag)
        return (
            same_recipe(recipe, self.recipe)
            and (origin.get("mask_version"), origin.get("outlines_digest")) == (MASK_VERSION, outlines)
            and (origin.get("slide_mpp") == mpp if mpp else not origin.get("mpp_given"))
            and (not self.full_precision or origin.get("precision") == "float32")
            and (origin.get("slide_stamp") == file_stamp(slide) or origin.get("slide_digest") == content_digest(slide))
        )

    def _thumbnail_path(self, slide_id: str) -> Path:
        return self.root / "thumbnails" / f"{slide_id}.jpg"


def identify_slide(slide: Path) -> dict[str, str]:
    return {"slide_stamp": file_stamp(slide), "slide_digest": content_digest(slide)}
