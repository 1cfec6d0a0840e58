"""Writes what discovery found as an architecture file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any, cast

from ray_smooth import architecture as public
from ray_smooth.plan.blocks import Architecture

_WIDTH, _INDENT = 100, "    "
_HEAD = '''"""What ray-smooth discovered about a model. docs/families.md explains each name.

To change it, edit this file and name it in smooth.architecture.
"""
'''

Kinds = Sequence[tuple[Sequence[int], Sequence[object]]]  # some layers' indices, and their blocks


def source_code(architecture: Architecture, kinds: Mapping[str, Kinds]) -> str:
    """`kinds` has the layers of each stack, by its path."""
    stacks, functions = [], []
    for stack in architecture.stacks:
        name = "blocks" if len(kinds) == 1 else f"{stack.stream}_blocks"
        functions.append("\n".join(_function(name, kinds[stack.path])))
        stacks.append(replace(stack, blocks=cast(Any, _Name(name))))
    whole = _code(replace(architecture, stacks=stacks), "", "ARCHITECTURE = ")
    body = "\n\n\n".join([*functions, whole])
    used = ", ".join(name for name in public.__all__ if f"{name}(" in body)
    return f"{_HEAD}\nfrom ray_smooth.architecture import {used}\n\n\n{body}\n"


class _Name(str):
    """A name in the file, as against a string."""


def _function(name: str, kinds: Kinds) -> Iterator[str]:
    *rare, (_, usual) = sorted(kinds, key=lambda kind: len(kind[0]))
    yield f"def {name}(config, index):"
    for indices, blocks in rare:
        yield f"{_INDENT}if index in {list(indices)}:"
        yield _code(blocks, 2 * _INDENT, "return ")
    yield _code(usual, _INDENT, "return ")


def _code(value: Any, indent: str, lead: str = "") -> str:
    """A value on one line if it fits, or else with each of its parts on a line of its own."""
    line = f"{indent}{lead}{_flat(value)}"
    if len(line) < _WIDTH or not (parts := _parts(value)):
        return line
    start, items, end = parts
    inner = "".join(f"{_code(item, indent + _INDENT, key)},\n" for key, item in items)
    return f"{indent}{lead}{start}\n{inner}{indent}{end}"


def _flat(value: Any) -> str:
    if parts := _parts(value):
        start, items, end = parts
        return start + ", ".join(key + _flat(item) for key, item in items) + end
    if isinstance(value, _Name):
        return value
    # A checkpoint's names are anyone's text, so they appear only as escaped strings.
    return json.dumps(value) if isinstance(value, str) and value.isascii() else ascii(value)


def _parts(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    """The opening, the items with what leads each, and the closing of a value that has parts."""
    if isinstance(value, Mapping):
        return "{", [(f"{_flat(key)}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list | tuple):
        return "[", [("", item) for item in value], "]"
    if not is_dataclass(value):
        return None
    items = []
    for field in fields(value):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        own = getattr(value, field.name)
        if own != default and (own or default is MISSING or own not in ([], ())):
            named = field.kw_only or default is not MISSING
            items.append((f"{field.name}=" if named else "", own))
    return f"{type(value).__name__}(", items, ")"
