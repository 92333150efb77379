"""The YAML under `models/` and `registry/`, and users' files of the same forms."""

import re
from collections import Counter
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from histoflow.errors import HistoflowError, one_line

_PACKAGE = Path(__file__).parent
# A wheel carries the two folders inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


class Record(BaseModel):
    """Settings that cannot change once made, and that refuse a misspelt key."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise yaml.YAMLError(f"'{repeated[0]}' is given twice")
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-4 as text unless it is written 1.0e-4.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE]-\d+$"), list("-+0123456789."))

R = TypeVar("R", bound=BaseModel)


def parse_yaml(text: str | bytes, source: object) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError) as error:
        raise HistoflowError(f"{source}: cannot be read as YAML: {one_line(error)}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise HistoflowError(f"{path}: no such file")
    content = parse_yaml(path.read_bytes(), path)
    if not isinstance(content, dict):
        raise HistoflowError(f"{path}: expected 'key: value' lines")
    return content


def validated(kind: type[R], content: Any, source: object) -> R:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".lstrip(": ") for fault in error.errors())
        raise HistoflowError(f"{source}: {'; '.join(faults)}") from error


def shipped_or_own(name: str, folder: str, what: str) -> Path:
    """The shipped file of this name, or the user's own if the name is a YAML file's."""
    if name.lower().endswith((".yaml", ".yml")):
        return Path(name)
    shipped = {path.stem: path for path in sorted((SHIPPED / folder).glob("*.yaml"))}
    if (path := shipped.get(name.lower().replace("_", "-"))) is None:
        raise HistoflowError(f"unknown {what} '{name}': choose {', '.join(shipped)}, or a .yaml file")
    return path
