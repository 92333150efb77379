"""Everything that decides what a feature means."""

from pydantic import Field

from histoflow.catalog import Record
from histoflow.files import digest_of


class Recipe(Record):
    backbone: str = Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$")
    weights: str = Field(pattern=r"^[0-9a-f]{16}$")
    """Digest of the backbone's weights, normalisation and pooling."""
    mpp: float = Field(gt=0)
    tile_px: int = Field(gt=0)
    input_px: int = Field(gt=0)

    @property
    def key(self) -> str:
        """Equal for recipes that give the same features, whatever name the backbone was called by."""
        return digest_of(self.model_dump(exclude={"backbone"}, exclude_defaults=True))

    def __str__(self) -> str:
        tiles = f"{self.tile_px} px tiles at {self.mpp:g} mpp, {self.input_px} px input"
        return f"{self.backbone} (weights {self.weights[:8]}, {tiles})"


def same_recipe(first: Recipe | None, second: Recipe | None) -> bool:
    return (first and first.key) == (second and second.key)


def describe(recipe: Recipe | None) -> str:
    return str(recipe) if recipe else "another tool (no recipe)"
