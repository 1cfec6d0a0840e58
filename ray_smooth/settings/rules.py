"""SmoothQuantConfig: which modules are smoothed, by which appliers and how strongly."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationError, field_validator

from ray_smooth.settings.validation import Section, explain, read_yaml

Alpha = float | str | dict[str, float | str]


def _one_alpha(value: Any) -> float | str:
    if value == "auto":
        return "auto"
    if isinstance(value, str):
        with suppress(ValueError):  # a number in quotes
            value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError("use auto, a number from 0 to 1, or a map of these by applier")
    return float(value)


def _alpha(value: Any) -> Alpha:
    if isinstance(value, Mapping):
        return {applier: _one_alpha(alpha) for applier, alpha in value.items()}
    return _one_alpha(value)


def _names(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


CheckedAlpha = Annotated[Alpha, BeforeValidator(_alpha)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
PathName = Annotated[
    str, BeforeValidator(lambda v: str(v) if isinstance(v, os.PathLike | int) else v)
]


class ModuleRule(Section):
    match: str
    alpha: CheckedAlpha | None = None
    appliers: Names | None = None

    @field_validator("appliers")
    @classmethod
    def _each_once(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("list each applier once")
        return names


class SmoothQuantConfig(Section):
    """The per-module rules. docs/rules.md explains each field."""

    alpha: CheckedAlpha = "auto"
    only_appliers: Names | None = None
    skip_appliers: Names = ()
    include: Names | None = None
    exclude: Names = ()
    per_module: tuple[ModuleRule, ...] = ()
    observe_include: Names | None = None
    observe_exclude: Names = ()
    unmatched: Literal["error", "warn"] = "error"
    architecture: PathName | None = None

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise explain(error, type(self), "smooth.") from None

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> Self:
        """Read the fields from a file. A relative `architecture` starts from the file's folder."""
        path = Path(path).expanduser()
        fields = read_yaml(path)
        if isinstance(fields.get("architecture"), str):
            fields["architecture"] = path.parent / Path(fields["architecture"]).expanduser()
        return cls(**fields)

    @field_validator("per_module", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return () if value is None else value
        if not all(isinstance(rule, Mapping) and "match" not in rule for rule in value.values()):
            raise ValueError("write {pattern: {alpha, appliers}} or [{match, alpha, appliers}]")
        return [{"match": pattern, **rule} for pattern, rule in value.items()]

    def _patterns(self) -> Iterator[tuple[str, str]]:
        for field in ("include", "exclude", "observe_include", "observe_exclude"):
            yield from ((field, pattern) for pattern in getattr(self, field) or ())
        yield from (("per_module", rule.match) for rule in self.per_module)

    def _named_appliers(self) -> Iterator[tuple[str, str]]:
        lists: list[tuple[str, Any]] = [
            ("only_appliers", self.only_appliers),
            ("skip_appliers", self.skip_appliers),
            ("alpha", self.alpha),
        ]
        for rule in self.per_module:
            lists += [("per_module", rule.appliers), ("per_module", rule.alpha)]
        for field, names in lists:
            if isinstance(names, tuple | dict):
                yield from ((field, name) for name in names)
