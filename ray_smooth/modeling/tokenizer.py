"""Loads the tokenizer, the chat template and the processor that vLLM would use for a model."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers

from ray_smooth.checkpoint.source import Source
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.loading import quiet
from ray_smooth.utils.files import matches
from ray_smooth.utils.text import read_json

_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def uses_tekken(source: Source) -> bool:
    """Whether mistral-common makes the model's tokens.

    vLLM takes it for a model that also ships in Mistral's own format. Without a chat template,
    nothing else could write a chat.
    """
    folder = source.folder
    if not (folder / "tekken.json").is_file():
        return False
    if any(matches(name, ["consolidated*.safetensors"]) for name in source.left_out()):
        return True
    config = folder / "tokenizer_config.json"
    in_config = config.is_file() and read_json(config).get("chat_template")
    return not in_config and not _has(folder, _TEMPLATE_FILES)


def load_tokenizer(source: Source) -> Any:
    folder, tekken = source.folder, uses_tekken(source)
    try:
        with quiet():
            if tekken:
                from transformers.tokenization_mistral_common import MistralCommonBackend

                # In the other modes, the role of a chat's last message is prescribed.
                return MistralCommonBackend.from_pretrained(folder, mode="agnostic")
            options = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=source.trusted, **options
            )
            tokenizer("a", verbose=False)  # some damaged settings fail only at the first use
            _take_processors_template(tokenizer, folder)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SmoothError(f"Cannot load a tokenizer from {folder}: {cause}") from None
    # Without its files, transformers builds a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:
        raise SmoothError(f"{folder} has no tokenizer files. Copy the model's tokenizer there.")
    return tokenizer


@lru_cache(maxsize=2)
def load_processor(folder: Path, trusted: bool) -> Any:
    """What turns pictures into a multimodal model's inputs."""
    try:
        with quiet():
            processor = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=trusted
            )
        if not (hasattr(processor, "image_processor") and hasattr(processor, "image_token")):
            raise ValueError("the model has none that takes pictures")
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        cure = (
            "Install ray-smooth with its pictures extra"
            if type(error) is ImportError
            else "Mend that"
        )
        raise SmoothError(
            f"The data has pictures, and no processor loads from {folder}: {cause}. {cure}, or set "
            "data.pictures=false to leave them out."
        ) from None
    return processor


def _take_processors_template(tokenizer: Any, folder: Path) -> None:
    """As in vLLM, a processor's template comes first, except for chats with tools."""
    own = tokenizer.chat_template
    if not _has(folder, ("chat_template.json", "processor_config.json")):
        return
    if own and not _has(folder, _PROCESSOR_FILES):
        return
    template = transformers.ProcessorMixin.get_processor_dict(folder)[0].get("chat_template")
    if isinstance(template, str) and template != own:
        for_tools = tokenizer.get_chat_template(tools=[]) if own else template
        tokenizer.chat_template = {"default": template, "tool_use": for_tools}


def _has(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)
