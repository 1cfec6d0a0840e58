"""Quotes paths and names on the command line, so that Hydra takes them as they were typed."""

import argparse
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_TEXT_KEYS = {
    *("model", "output_dir", "stats", "scales", "smooth.file", "smooth.architecture"),
    *("data.path", "data.column", "data.subset", "data.split", "evaluate.path", "upload_to"),
}


def as_typed(arguments: Sequence[str]) -> list[str]:
    """Hydra would read 2026_12_26 as a number, and refuse letters such as é or a leading ~."""
    sweeps = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(arguments)
    found = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if equals and key.lstrip("+") in _TEXT_KEYS and not _is_kept(value, sweeps):
            parts = value.split(",") if sweeps else [value]
            quoted = [part if _is_kept(part, sweeps) else _quoted(part) for part in parts]
            argument = f"{key}={','.join(quoted)}"
        found.append(argument)
    return found


def config_flags(arguments: Sequence[str]) -> list[str]:
    """Hydra's flags that say where the settings' files lie."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("path", "name", "dir"):
        parser.add_argument(f"--config-{name}", f"-c{name[0]}", dest=name)
    found = vars(parser.parse_known_args(arguments)[0])
    return [f"--config-{name}={value}" for name, value in found.items() if value]


def _is_kept(value: str, sweeps: bool) -> bool:
    """Whether Hydra reads a value as text, as null, or as a whole number that is spelt alike."""
    try:
        override = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return False
    if override.is_sweep_override():
        return sweeps and not set("(\\'\"").isdisjoint(value)  # it uses Hydra's own syntax
    parsed = override.value()
    return (
        parsed is None or isinstance(parsed, str) or (type(parsed) is int and str(parsed) == value)
    )


def _quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()
