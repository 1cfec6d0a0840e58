"""Fills the pages' templates. Every value is escaped, unless it is one of our plots."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ray_smooth.utils.records import atomic

_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_page(path: Path, template: str, **values: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(_TEMPLATES.get_template(template).render(values), "utf-8", "replace")
