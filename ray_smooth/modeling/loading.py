"""Loads configs and finds model classes through transformers, quietly and with our own errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from inspect import getclosurevars, isfunction
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import logging

from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import ALIASES, language_config, make_hookable, own_classes
from ray_smooth.plan.families import is_built_in
from ray_smooth.utils.text import read_json

_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForImageTextToText")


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
    """Load a config. One that names the model's own code is refused unless that is `trusted`."""
    saved = read_json(folder / "config.json")
    model_type = saved.get("model_type")
    alias = ALIASES.get(str(model_type))
    unknown = (alias or str(model_type)) not in transformers.CONFIG_MAPPING
    own = own_classes(model_type, saved.get("auto_map"))
    if unknown and not saved.get("auto_map"):
        raise SmoothError(
            f"Unknown architecture {model_type!r}: transformers {transformers.__version__} has no "
            f"class for it, and {folder / 'config.json'} names no code of its own in auto_map."
        )
    if unknown and not trusted:
        raise SmoothError(
            f"{folder} brings its own code for {model_type!r}. If you have read and trust it, set "
            "trust_remote_code=true."
        )
    if own and not trusted:
        raise SmoothError(
            f"The auto_map in {folder / 'config.json'} names the model's own class, "
            f"{next(iter(own.values()))}. A fold that is exact in transformers' {model_type} may "
            "break it. If you have read and trust that code, set trust_remote_code=true to check "
            "the folds against it. If you will never run it, remove auto_map."
        )
    try:
        with quiet():
            if alias and not own:
                config = transformers.AutoConfig.for_model(**saved | {"model_type": alias})
            else:
                remote = unknown or bool(own)
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote)
    except Exception as error:  # each config class validates in its own way
        raise SmoothError(f"transformers refuses {folder / 'config.json'}: {error}") from None
    make_hookable(config)
    if (inner := language_config(config)) is not config and inner.model_type in ALIASES:
        inner.model_type = ALIASES[inner.model_type]
    for part in (config, language_config(config)):  # its weights are read decoded
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    if inner is not config and not is_built_in(config):
        inner.wrapper_type = config.model_type  # see `layer_class`
    return config


def own_class_name(config: Any) -> str | None:
    """The class in the model's own code that it was saved from, if it has such code."""
    classes = own_classes(config.model_type, getattr(config, "auto_map", None))
    saved = [n for n in classes.values() if n.rpartition(".")[2] in (config.architectures or ())]
    usual = [classes[auto] for auto in _AUTO_CLASSES if auto in classes]
    return next(iter([*saved, *usual, *classes.values()]), None)


def model_class(config: Any, head: bool) -> Any:
    """The class to build a config from `load_config` with: the generator, or else its base.

    The generator comes whole where its constructor may change the base: in a model's own code,
    and in a family that is not built in.
    """
    if name := own_class_name(config):
        try:
            return get_class_from_dynamic_module(name, config.name_or_path)
        except Exception as error:  # its code may raise anything
            raise SmoothError(f"Cannot load the model's own class {name}: {error!r}") from error
    if not head and not _is_unknown_generator(config):
        mapping: Any = transformers.MODEL_MAPPING
    elif language_config(config) is not config:
        mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    elif config.is_encoder_decoder:
        mapping = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        mapping = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in mapping and not head and (base := _base_in_wrapper(config)):
        return _with_cpu_paths(base)
    if type(config) not in mapping:
        raise SmoothError(f"transformers has no class for {config.model_type!r}, nor has auto_map.")
    return _with_cpu_paths(mapping[type(config)])


@cache
def _with_cpu_paths(kind: Any) -> Any:
    """transformers calls the GPU kernels of `fla` and its like on any tensor, if it finds them."""

    def by_device(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        x = next(one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
        suits = x.is_cuda and x.dtype != torch.float64
        return (kernel if suits else kernel.__wrapped__)(*args, **kwargs)

    for name, one in list(vars(module := sys.modules[kind.__module__]).items()):
        if isfunction(one) and getclosurevars(one).nonlocals.get("is_new_implementation"):
            setattr(module, name, partial(by_device, one))
    return kind


def layer_class(config: Any) -> Any:
    """The class that loads a language model's layers from tensors named as in its checkpoint."""
    kind = model_class(config, head=False)
    wrapper = getattr(config, "wrapper_type", None)
    return _with_renames_of(wrapper, kind) if wrapper else kind


@cache
def _with_renames_of(wrapper: str, kind: Any) -> Any:
    """transformers may keep the renames within layers under the multimodal model's type."""
    from transformers import conversion_mapping  # which takes seconds

    renames = conversion_mapping.get_checkpoint_conversion_mapping(wrapper)
    if not (in_layers := [r for r in renames or () if not r.source_patterns[0].startswith("^")]):
        return kind
    name = f"{kind.__name__}In_{wrapper}"  # a class of our own, so that no other load changes
    conversion_mapping.register_checkpoint_conversion_mapping(name, in_layers)
    return type(name, (kind,), {"__module__": kind.__module__})


def _base_in_wrapper(config: Any) -> Any:
    """The class of a language model that transformers lists only inside a multimodal one."""
    name = type(config).__name__.replace("Config", "Model")
    return getattr(transformers, name, None)


def _is_unknown_generator(config: Any) -> bool:
    causal: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if language_config(config) is not config or type(config) not in causal:
        return False
    return config.architectures == [causal[type(config)].__name__] and not is_built_in(config)
