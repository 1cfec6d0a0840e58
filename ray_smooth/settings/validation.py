"""The base of all settings: strict fields, and errors in the user's terms."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from ray_smooth.errors import SmoothError, nearest
from ray_smooth.utils.text import read_text


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def keys_of(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting in a section."""
    for name, field in section.model_fields.items():
        yield prefix + name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from keys_of(kind, f"{prefix}{name}.")


def unknown_key(key: str, section: type[BaseModel], prefix: str = "") -> str:
    return f"Unknown setting {key}. Nearest: {nearest(key, keys_of(section, prefix))}."


def explain(error: ValidationError, section: type[BaseModel], prefix: str = "") -> SmoothError:
    lines = []
    for problem in error.errors():
        key = prefix + ".".join(map(str, problem["loc"]))
        if problem["loc"][-1:] == ("literal['auto']",):  # the other half of a union says it all
            continue
        if problem["loc"][-1:] == ("bool",):
            given = f"{key.removesuffix('.bool')}={problem['input']!r}"
            lines.append(f"{given} is not valid: use true, false or auto.")
        elif problem["type"] == "extra_forbidden":
            lines.append(unknown_key(key, section, prefix))
        elif isinstance(problem["input"], dict) or "vllm_args" in key:  # which may hold a secret
            lines.append(f"{key}: {problem['msg'].removeprefix('Value error, ')}.")
        else:
            cause = problem["msg"].removeprefix("Value error, ")
            lines.append(f"{key}={problem['input']!r} is not valid: {cause[0].lower()}{cause[1:]}.")
    return SmoothError("\n".join(lines))


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML lets a repeated key replace the first, which would drop a rule in silence.
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for position, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:position]):
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(path), _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise SmoothError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise SmoothError(f"{path} must hold settings, as lines of `name: value`.")
    return content
