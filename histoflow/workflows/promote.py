"""`promote`: moving an alias to a version that works."""

from typing import Annotated

from histoflow.errors import HistoflowError, listed
from histoflow.workflows.options import Result, command


@command
def promote(
    name: Annotated[str, "the registered model"],
    version: Annotated[int | str, "a version number, or an alias such as staging"],
    *,
    to: Annotated[str, "staging or production"],
) -> Result:
    """Point the staging or production alias at a version.

    The version must first load and reproduce its stored example. A running server keeps its old version until it
    is restarted.
    """
    from histoflow.catalog import SHIPPED, read_yaml

    alias, policies = to.lower(), read_yaml(SHIPPED / "registry/promotion.yaml")
    if alias not in policies:
        raise HistoflowError(f"--to '{to}': choose {listed(policies)}")

    from histoflow.inference.kinds import check_any
    from histoflow.tracking.models import locate_model
    from histoflow.tracking.registry import find_version, move_alias
    from histoflow.tracking.store import open_store

    with open_store(create=False) as store:
        number = int(find_version(store, name, str(version)).version)
        with locate_model(f"models:/{name}/{number}") as located:
            check_any(located.folder, policies[alias]["example_tolerance"])
        before = move_alias(store, name, alias, number)
    return {
        "model_uri": f"models:/{name}@{alias}",
        "name": name,
        "alias": alias,
        "version": number,
        "previous_version": before,
    }
