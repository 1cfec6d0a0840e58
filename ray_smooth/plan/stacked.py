"""Experts that share a 3-D tensor count as tensors of their own, named `tensor[expert]`."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

Shapes = Mapping[str, tuple[int, ...]]
Value = TypeVar("Value")


def part_name(tensor: str, expert: int) -> str:
    return f"{tensor}[{expert}]"


def whole_name(name: str) -> tuple[str, int | None]:
    """The stored tensor, and the expert within it if it is stacked."""
    tensor, bracket, expert = name.partition("[")
    return (tensor, int(expert[:-1])) if bracket else (name, None)


def unstack(
    values: Mapping[str, Value], stacked: Collection[str], parts: Callable[[Value], Iterable[Value]]
) -> dict[str, Value]:
    found: dict[str, Value] = {}
    for name, value in values.items():
        if name in stacked:
            found |= {part_name(name, expert): part for expert, part in enumerate(parts(value))}
        else:
            found[name] = value
    return found


def restack(values: Mapping[str, Value], stack: Callable[[list[Value]], Value]) -> dict[str, Value]:
    """The reverse of `unstack`, for the experts that `values` has."""
    found = {}
    parts: dict[str, dict[int, Value]] = {}
    for name, value in values.items():
        tensor, expert = whole_name(name)
        found[tensor] = value  # a stacked tensor keeps the place of its first expert
        if expert is not None:
            parts.setdefault(tensor, {})[expert] = value
    return found | {name: stack([some[e] for e in sorted(some)]) for name, some in parts.items()}
