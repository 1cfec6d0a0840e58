"""The built-in families, one file each, and the user's own."""

import importlib
import pkgutil
import runpy
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.plan.blocks import Architecture
from ray_smooth.plan.configs import ALIASES, language_config

# Multimodal models that run a plain language model, described by their `text_config`.
WRAPPERS = (
    *("gemma3", "gemma4", "idefics3", "kimi_k25", "llama4", "llava", "mistral3"),
    *("qwen2_5_vl", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)


def built_in() -> dict[str, Architecture]:
    families: dict[str, Architecture] = {}
    for module in pkgutil.iter_modules(__path__):
        family = importlib.import_module(f"{__name__}.{module.name}").ARCHITECTURE
        families |= dict.fromkeys(family.model_types, family)
    return families


def is_built_in(config: Any) -> bool:
    inner = language_config(config).model_type
    if not (family := built_in().get(inner)) or config.model_type not in (inner, *WRAPPERS):
        return False
    return len(family.stacks) == 1 or bool(config.is_encoder_decoder)  # not its decoder alone


def find_architecture(config: Any, file: str | None) -> Architecture:
    """The family of a transformers config. An architecture file wins over the built-in ones."""
    inner = language_config(config).model_type
    if file is not None:
        own = load_architecture(file)
        if inner not in own.model_types:
            raise SmoothError(
                f"{file} describes {', '.join(own.model_types)}, but the model's type is {inner!r}."
            )
        return own
    families = built_in()
    if inner != config.model_type and config.model_type not in WRAPPERS:
        raise unknown_architecture(config.model_type)
    if inner not in families:
        raise unknown_architecture(inner)
    return families[inner]


def unknown_architecture(model_type: object) -> SmoothError:
    return SmoothError(
        f"Unknown architecture {model_type!r}. "
        f"Known: {', '.join(sorted({*built_in(), *WRAPPERS, *ALIASES}))}. "
        "To add one, name an architecture file in smooth.architecture (see docs/families.md)."
    )


def load_architecture(file: str) -> Architecture:
    path = Path(file).expanduser()
    if not path.is_file():
        raise SmoothError(f"smooth.architecture: there is no file {file}.")
    try:
        architecture = runpy.run_path(str(path)).get("ARCHITECTURE")
    except Exception as error:
        raise SmoothError(f"The architecture file {file} failed: {error!r}") from error
    if not isinstance(architecture, Architecture):
        raise SmoothError(
            f"{file} must set ARCHITECTURE to a ray_smooth.architecture.Architecture."
        )
    return architecture
