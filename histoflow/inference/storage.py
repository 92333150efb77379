"""A model on disk: JSON and safetensors, with a made-up example and its answer to check a copy against."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from histoflow.catalog import validated
from histoflow.errors import HistoflowError, one_line
from histoflow.features.bags import Bag, read_bag, write_bag
from histoflow.features.folder import recipe_file
from histoflow.files import write_json
from histoflow.inference.config import FORMAT_VERSION, ModelConfig
from histoflow.inference.model import Model
from histoflow.nets.classifier import Classifier

_EXAMPLE_TILES = 4


def save_model(model: Model, folder: Path) -> None:
    write_json(folder / "model.json", model.config.model_dump(mode="json"))
    for number, classifier in enumerate(model.classifiers):
        save_file(classifier.state_dict(), folder / f"member-{number}.safetensors")
    for digest, source in model.recipe_files.items():
        (folder / "recipe").mkdir(exist_ok=True)
        shutil.copyfile(source, recipe_file(folder, digest))
    example = example_bags(model)
    for name, bag in example.items():
        write_bag(bag, folder / "example" / f"{name}.h5")
    answer = model.probabilities({name: [bag] for name, bag in example.items()})
    write_json(folder / "example/probabilities.json", answer.tolist())


def load_model(folder: Path, device: torch.device) -> Model:
    try:
        content = json.loads((folder / "model.json").read_bytes())
        if content.get("format_version") != FORMAT_VERSION:
            raise HistoflowError(f"{folder}: model format {content.get('format_version')} needs a newer histoflow")
        config = validated(ModelConfig, content, folder / "model.json")
        widths = {each.name: each.width for each in config.inputs}
        classifiers = []
        for number, member in enumerate(config.members):
            with torch.device("meta"):  # skips drawing random weights that would be replaced at once
                classifier = Classifier(member.architecture, widths[member.input], len(config.classes), member.network)
            # Copied out of the mapped file, whose alignment would change the last digits of a result.
            weights = {key: value.clone() for key, value in load_file(folder / f"member-{number}.safetensors").items()}
            classifier.load_state_dict(weights, assign=True)
            classifiers.append(classifier.to(device).eval())
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise HistoflowError(f"{folder}: the model's files are missing or damaged: {one_line(error)}") from error
    return Model(config, classifiers, {file.stem: file for file in folder.glob("recipe/*.safetensors")})


def check_model(folder: Path, tolerance: float) -> None:
    """Refuse a stored model whose backbones are damaged, or that no longer gives its stored answer."""
    model = load_model(folder, torch.device("cpu"))
    if model.recipe_files:
        model.sources()
    answer = model.probabilities(
        {each.name: [read_bag(folder / f"example/{each.name}.h5")] for each in model.config.inputs}
    )
    difference = np.abs(answer - json.loads((folder / "example/probabilities.json").read_bytes())).max()
    if difference > tolerance:
        raise HistoflowError(f"{folder}: the answer for its stored example is off by {difference:.2g}")


def example_bags(model: Model) -> dict[str, Bag]:
    """Random numbers at the features' scale, and no patient's data."""
    rng = np.random.default_rng(0)
    scalers = {
        member.input: classifier for member, classifier in zip(model.config.members, model.classifiers, strict=True)
    }
    coords = 512 * np.stack(np.divmod(np.arange(_EXAMPLE_TILES), 2), axis=1)
    bags = {}
    for each in model.config.inputs:
        mean, scale = scalers[each.name].mean.cpu().numpy(), scalers[each.name].scale.cpu().numpy()
        # Small noise keeps the answer away from 0 and 1, where damaged weights would not show.
        noise = 0.1 * rng.standard_normal((_EXAMPLE_TILES, each.width), np.float32)
        bags[each.name] = Bag(mean + scale * noise, coords, each.recipe)
    return bags
