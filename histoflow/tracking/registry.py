"""Registered versions and their aliases."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from histoflow.errors import HistoflowError, listed
from histoflow.tracking.runs import Run, safe_key
from histoflow.tracking.store import Store

_INPUT_TAG = "histoflow.takes"


class Listed(NamedTuple):
    uri: str
    title: str
    aliases: list[str]


def register(
    run: Run, name: str, model_id: str, metrics: Mapping[str, float | None], description: str, takes: str
) -> int:
    """A new version, unless this run registered one before it was interrupted."""
    client = run.store.client
    with suppress(MlflowException):  # it exists; any other fault shows again below
        client.create_registered_model(name)
    if earlier := [version for version in client.search_model_versions(f"run_id = '{run.id}'") if version.name == name]:
        return int(earlier[0].version)
    tags = {safe_key(key): value for key, value in metrics.items() if value is not None} | {_INPUT_TAG: takes}
    version = client.create_model_version(
        name, f"models:/{model_id}", run.id, tags, description=description, model_id=model_id
    )
    return int(version.version)


def find_version(store: Store, name: str, which: str) -> ModelVersion:
    """`which` is a number, `latest`, or an alias in any letter case, which also covers MLflow's old stage names."""
    aliases = _registered(store, name).aliases
    number = aliases.get(which) or aliases.get(which.lower()) or which.lower().removeprefix("v")
    versions = {str(version.version): version for version in store.client.search_model_versions(f"name = '{name}'")}
    if number == "latest" and versions:
        number = max(versions, key=int)
    if str(number) not in versions:
        known = [*sorted(aliases), *sorted(versions, key=int, reverse=True)]
        raise HistoflowError(f"model '{name}' has no version or alias '{which}'; it has {listed(known) or 'none'}")
    return versions[str(number)]


def versions_taking(store: Store, inputs: Collection[str]) -> list[Listed]:
    """Newest first. `inputs` are some of slides, bags, tiles and covariates."""
    client = store.client
    aliases = {model.name: model.aliases for model in _all_pages(client.search_registered_models)}
    versions = [each for each in _all_pages(client.search_model_versions) if each.tags.get(_INPUT_TAG) in inputs]
    return [
        Listed(
            f"models:/{each.name}/{each.version}",
            f"{each.name}, version {each.version}",
            sorted(alias for alias, number in aliases.get(each.name, {}).items() if str(number) == str(each.version)),
        )
        for each in sorted(versions, key=lambda each: -each.creation_timestamp)
    ]


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


def move_alias(store: Store, name: str, alias: str, version: int) -> int | None:
    """Returns the version that had the alias before."""
    before = _registered(store, name).aliases.get(alias)
    store.client.set_registered_model_alias(name, alias, str(version))
    return int(before) if before else None


def _registered(store: Store, name: str) -> RegisteredModel:
    if re.fullmatch(r"[^'\\]+", name):  # the name goes into a filter string
        try:
            return store.client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    known = [model.name for model in store.client.search_registered_models()]
    raise HistoflowError(f"no registered model '{name}'; this store has {listed(known) or 'none'}")
