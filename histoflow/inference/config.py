"""The JSON part of a stored model. Nothing in it identifies a patient."""

from typing import Any, Literal

from histoflow.catalog import Record
from histoflow.features.recipe import Recipe, describe

FORMAT_VERSION = 1


class Input(Record):
    """One kind of bag that the model takes. An ensemble of several backbones has one for each."""

    name: str
    width: int
    recipe: Recipe | None
    full_precision: bool = False
    """Trained on float32 features, and so extracts them that way from a raw slide."""

    def __str__(self) -> str:
        return f"{self.width} features from {describe(self.recipe)}"


class Member(Record):
    input: str
    architecture: str
    network: dict[str, Any]
    with_positions: bool
    weight: float = 1.0
    """Its share of the mean probability."""


class ModelConfig(Record):
    format_version: int = FORMAT_VERSION
    target: str
    classes: list[str]
    threshold: float = 0.5
    unit: Literal["patient", "tile"] = "patient"
    """What one prediction is about."""
    inputs: list[Input]
    members: list[Member]
    training_runs: list[str] = []
    """The MLflow runs that hold the lists of patients it has seen."""
    member_uris: list[str] = []
    """For an ensemble of logged models: each one, pinned."""
