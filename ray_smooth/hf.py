"""Loads configs and tokenizers through transformers, quietly and with our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import logging

from ray_smooth.errors import SmoothError
from ray_smooth.plan.families import language_config, unknown_architecture
from ray_smooth.text import read_json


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


def load_config(folder: Path) -> Any:
    model_type = read_json(folder / "config.json").get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise unknown_architecture(model_type)
    try:
        with quiet():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise SmoothError(f"transformers refuses {folder / 'config.json'}: {error}") from None
    if getattr(config, "slow_but_exact", False):
        config.slow_but_exact = False  # BLOOM would use its weights without calling their modules
    return config


def load_tokenizer(folder: Path) -> Any:
    try:
        with quiet():
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SmoothError(f"Cannot load a tokenizer from {folder}: {cause}") from None
    # Without its files, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise SmoothError(f"{folder} has no tokenizer files. Copy the model's tokenizer there.")
    return tokenizer


def attention_kernel(config: Any) -> str | None:
    """transformers' default kernel ignores the cap that Gemma 2 puts on attention logits."""
    return "eager" if getattr(language_config(config), "attn_logit_softcapping", None) else None
