"""The files beside a model's weights that a result may hold: what a loader reads, and the licence.

A model's folder may also hold secrets, training data and logs. So nothing is taken unless it is
named here, or by one of the model's own configs.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.utils.files import matches
from ray_smooth.utils.text import read_json, read_text

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")

_CONFIGS = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "processor_config.json"),
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
_TOKENIZERS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "bpe.codes", "dict.txt", "normalizer.json"),
    *("tokenizer.model", "tokenizer.model.v*", "tiktoken.model", "*.tiktoken", "spiece.model"),
    *("sentencepiece*.model", "spm*.model", "source.spm", "target.spm", "prophetnet.tokenizer"),
    *("vocab-src.json", "vocab-tgt.json", "target_vocab.json", "entity_vocab.json"),
    *("emoji.json", "byte_maps.json", "word_shape.json", "word_pronunciation.json"),
    *("chat_template.jinja", "chat_template.json"),
)
HEADS = ("value_head.safetensors", "value_head.bin", "*projector.safetensors", "*projector.bin")
_MODULES, _TEMPLATES = "modules.json", "additional_chat_templates"
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
_LICENCE = re.compile(
    r"(?!\.|.*(?i:key|secret|token|\.(jsonl?|[ct]sv|parquet|env|py|zip)$))"
    r"(.*(LICEN[CS]E|NOTICE|COPYING|US(E|AGE)_POLICY|License\b).*"
    r"|(?i:(licen[cs]e|notice|use_policy)(\.(md|txt|rst|pdf))?))"
)
_CREDENTIAL = re.compile(
    r"(.*(hf|hub|auth|api|access|session|wandb|github)_)?token|.*(api_?key|secret|password).*",
    re.IGNORECASE,
)
_WORDS = re.compile(
    r"id2label|label2id|.*tokens(_decoder)?|chat_template"
)  # may look like anything
_PLACE = re.compile(r".*(path|file|dir|folder)s?")
_LOCAL_PATH = re.compile(r"(?!\w+://)([/~.]|.*\\|.*/.*/)")  # a hub id has one slash at most
_ABSOLUTE_PATH = re.compile(r"~?/[\w.-]+/.+")

Children = Callable[[str], set[str]]  # from a subfolder's name, or "", to the names in it


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


def is_loaded(name: str) -> bool:
    """Whether a loader reads a file of this name, if it lies beside a model's config."""
    return not name.startswith(".") and matches(name, (*_CONFIGS, *_TOKENIZERS, *HEADS, _MODULES))


def small_files(folder: Path, children: Children) -> set[str]:
    """Their names. A file that names others must be in `folder` for those to be found."""
    top = children("")
    found = {name for name in top if is_loaded(name) or is_licence(name)}
    found |= {f"{_TEMPLATES}/{name}" for name in children(_TEMPLATES) if name.endswith(".jinja")}
    for module in _modules(folder):
        found |= {f"{module}/{name}" for name in children(module) if name in _MODULE_FILES}
    named = {name for config in found & set(_CONFIGS) for name in _code_of(folder / config)}
    while new := (named & top) - found:
        found |= new
        named = {name for file in new if file.endswith(".py") for name in _read_by(folder / file)}
    return {name for name in found if not (folder / name).is_dir()}


def cleaned(path: Path) -> bytes | None:
    """A config without quantization, credentials and local paths. None if it has none of them."""
    if path.name not in _CONFIGS:
        return None
    content = read_json(path)
    clean = _without_private(content, any_path="auto_map" not in content)
    for part in (clean, clean.get("text_config")):
        for key in QUANTIZATION_KEYS:
            if isinstance(part, dict) and part.get(key):
                del part[key]
    return None if clean == content else (json.dumps(clean, indent=2) + "\n").encode()


def _without_private(value: Any, any_path: bool) -> Any:
    """A copy of a config without what the saving program noted of its own machine and account.

    Without `any_path`, a path stays unless its key calls it one: a model's own code may need it.
    """

    def is_private(key: str, inner: Any) -> bool:
        if not isinstance(inner, str):
            return isinstance(inner, list) and any(is_private(key, item) for item in inner)
        if _PLACE.fullmatch(key):
            return bool(_LOCAL_PATH.match(inner))
        return bool(_CREDENTIAL.fullmatch(key) or (any_path and _ABSOLUTE_PATH.fullmatch(inner)))

    if isinstance(value, list):
        return [_without_private(item, any_path) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: inner if _WORDS.fullmatch(key) else _without_private(inner, any_path)
        for key, inner in value.items()
        if _WORDS.fullmatch(key) or not is_private(key, inner)
    }


def _modules(folder: Path) -> list[str]:
    """The subfolders that sentence-transformers loads."""
    if not (folder / _MODULES).is_file():
        return []
    try:
        paths = [module.get("path", "") for module in json.loads(read_text(folder / _MODULES))]
        return [path for path in paths if re.fullmatch(r"\w[\w.-]*", path)]
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise SmoothError(f"{folder / _MODULES} must list the model's modules, in JSON.") from None


def _code_of(config: Path) -> Iterator[str]:
    """The Python files that a config names."""
    if config.is_file():
        content = read_json(config)
        maps = [part.get("auto_map") for part in (content, *content.values()) if type(part) is dict]
        text = json.dumps([maps, content.get("custom_pipelines")])
        yield from (f"{module}.py" for module in re.findall(r'(?:"|--)(\w+)\.\w+"', text))


def _read_by(code: Path) -> Iterator[str]:
    """The files that a model's own code imports, and the vocabularies that it declares."""
    with suppress(FileNotFoundError):
        text = code.read_text("utf-8", "replace")
        modules = re.findall(r"^\s*from\s+\.(\w+)\s+import", text, re.MULTILINE)
        for names in re.findall(r"^\s*from\s+\.\s+import\s+(\([^)]*|.*)", text, re.MULTILINE):
            modules += re.findall(r"\w+", names)
        yield from (f"{module}.py" for module in modules)
        for table in re.findall(r"vocab_files_names[^=\n]*=\s*\{([^}]*)", text, re.IGNORECASE):
            yield from re.findall(r""":\s*["'](?:\./)?(\w[^"']*)""", table)
