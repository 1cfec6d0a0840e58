"""Loads configs and tokenizers through transformers, quietly and with our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging

from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import language_config, make_hookable
from ray_smooth.plan.families import unknown_architecture
from ray_smooth.utils.text import read_json


@contextmanager
def quiet() -> Iterator[None]:
    """Silence loading reports and progress bars. Callers check what the reports would say."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def load_config(folder: Path, trusted: bool = False) -> Any:
    """Load a config with transformers' own class, or else with the model's if it is `trusted`."""
    saved = read_json(folder / "config.json")
    model_type = saved.get("model_type")
    remote = not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING
    if remote and not saved.get("auto_map"):
        raise unknown_architecture(model_type)
    if remote and not trusted:
        raise SmoothError(
            f"{folder} brings its own code for {model_type!r}. If you have read and trust it, set "
            "trust_remote_code=true, and describe the model in smooth.architecture."
        )
    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    except Exception as error:  # each config class validates in its own way
        raise SmoothError(f"transformers refuses {folder / 'config.json'}: {error}") from None
    make_hookable(config)
    return config


def model_class(config: Any, auto: str) -> Any:
    """The class that one of transformers' Auto classes takes for a config."""
    mapping = getattr(transformers, auto)._model_mapping
    # Only a trusted config is of a class from outside transformers.
    if type(config).__module__.startswith("transformers."):
        return mapping[type(config)]
    if auto not in config.auto_map:
        raise SmoothError(f"The auto_map in the model's config.json names no {auto}.")
    return get_class_from_dynamic_module(config.auto_map[auto], config.name_or_path)


def generator_auto(config: Any) -> str:
    if language_config(config) is not config:
        return "AutoModelForImageTextToText"
    return "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"


def base_class(config: Any) -> Any:
    return model_class(config, "AutoModel")


def load_tokenizer(folder: Path, trusted: bool = False) -> Any:
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trusted
            )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SmoothError(f"Cannot load a tokenizer from {folder}: {cause}") from None
    # Without its files, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise SmoothError(f"{folder} has no tokenizer files. Copy the model's tokenizer there.")
    return tokenizer
