"""Finds the user's model, on disk or on the hub, and knows which of its files are weights."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, NotASafetensorsRepoError
from huggingface_hub.utils import TensorInfo, validate_repo_id  # type: ignore[attr-defined]

from ray_smooth.errors import SmoothError
from ray_smooth.utils.files import matches
from ray_smooth.utils.text import read_json

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LEGACY, LEGACY_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"

# Weights in any form. A copy that stayed unsmoothed might be the one that a server loads.
_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.npz"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.onnx.data", "*.tflite", "*.mlmodel", "*.nemo"),
    *("*.index.json", "original/*", "onnx/*", "openvino/*", "coreml/*", "*.mlpackage/*"),
)
# Files with such names that are parts of the model beside its layers.
_PARTS = ("[0-9]_*/*", "value_head.*", "*projector*", "training_args.bin")
_QUANTIZATION = ("quantization_config", "compression_config", "quantization")
_DECODED = ("fp8", "compressed-tensors", "mxfp4")
CONVERT = "ray-smooth reads the safetensors or .bin files that save_pretrained writes."


@dataclass(frozen=True)
class Source:
    """A model whose small files are on disk. A hub model's weights come with `fetch_weights`."""

    folder: Path
    repo: str | None
    remote_files: tuple[str, ...] = ()  # none when offline
    trusted: bool = False  # its remote code
    stamp: str | None = None  # of a checkpoint that a run made: what it was made from

    def check_config(self) -> None:
        """Refuse a folder that is no plain model, before anything slow is imported."""
        name = self.repo or self.folder
        if (self.folder / "adapter_config.json").exists():
            raise SmoothError(
                f"{name} has an adapter, which smoothing would break. "
                "Merge it into the model first, as with peft's merge_and_unload."
            )
        for file in self._local_files():
            if not (self.folder / file).exists() and not is_other_weights(file):
                raise SmoothError(
                    f"{self.folder / file} is a link to nothing. Restore its target, or remove it."
                )
        if not (self.folder / "config.json").is_file():
            raise SmoothError(f"{name} has no config.json, so it is no model.")
        config = read_json(self.folder / "config.json")
        self.quantization()
        usual = SINGLE if self.shards() == [SINGLE] else INDEX
        if (named := config.get("transformers_weights")) not in (None, usual):
            raise SmoothError(
                f"The config of {name} sets transformers_weights={named!r}, so transformers and "
                f"vLLM would load different files. Name the weights {SINGLE}, or their index "
                f"{INDEX}, and remove that key."
            )

    def quantization(self) -> dict[str, Any] | None:
        """The config's `quantization_config`, if it has one. Raises unless it can be decoded."""
        parts = _parts(read_json(self.folder / "config.json"))
        found = [(key, part[key]) for part in parts for key in _QUANTIZATION if part.get(key)]
        if (self.folder / "hf_quant_config.json").exists():
            method = "modelopt"
        elif not found:
            return None
        else:
            key, settings = found[0]
            settings = settings if isinstance(settings, dict) else {}
            method = settings.get(
                "quant_method", "MLX" if key == "quantization" else "no known form"
            )
            if method in _DECODED and settings.get("transform_config"):
                method = f"{method} with online transforms"
            if method in _DECODED:
                return settings
        raise SmoothError(
            f"{self.repo or self.folder} is already quantized, in {method}. ray-smooth decodes "
            f"only {', '.join(_DECODED)}. Smooth the original model."
        )

    def plain_config(self) -> dict[str, Any]:
        """The content of config.json, without any quantization."""
        config = read_json(self.folder / "config.json")
        if self.quantization():
            for part in _parts(config):
                for key in _QUANTIZATION:
                    part.pop(key, None)
        return config

    def shards(self) -> list[str]:
        """The weight files that transformers would load."""
        if (self.folder / SINGLE).exists() or not (self.folder / INDEX).exists():
            return [SINGLE]
        return sorted(set(self.weight_map().values()))

    def legacy_shards(self) -> list[str]:
        """The .bin files, if the model has no safetensors."""
        has = {
            name
            for name in (SINGLE, INDEX, _LEGACY, LEGACY_INDEX)
            if name in self.remote_files or os.path.lexists(self.folder / name)
        }
        if not has or has & {SINGLE, INDEX}:
            return []
        return [_LEGACY] if _LEGACY in has else sorted(set(self.weight_map(LEGACY_INDEX).values()))

    def weight_map(self, name: str = INDEX) -> dict[str, str]:
        index = self.folder / name
        mapping = read_json(index).get("weight_map")
        if not isinstance(mapping, dict) or not mapping:
            raise SmoothError(f"{index} has no weight_map.")
        for file in mapping.values():
            if (
                not isinstance(file, str)
                or file in ("", "..")
                or Path(file).name != file
                or "\0" in file
            ):
                raise SmoothError(f"{index} names {file!r}, which is not a file in its folder.")
        return mapping

    def has_weights(self) -> bool:
        return all(
            (self.folder / shard).is_file() for shard in self.legacy_shards() or self.shards()
        )

    def fetch_weights(self) -> None:
        if self.repo and not self.has_weights():
            with _hub_errors(self.repo):
                huggingface_hub.snapshot_download(
                    self.repo,
                    revision=self.folder.name,
                    allow_patterns=self.legacy_shards() or self.shards(),
                )

    def remote_headers(self) -> dict[str, dict[str, TensorInfo]]:
        """Each shard's tensors, without a download of the weights."""
        assert self.repo
        with _hub_errors(self.repo):
            found = huggingface_hub.get_safetensors_metadata(self.repo, revision=self.folder.name)
        return {file: header.tensors for file, header in found.files_metadata.items()}

    def other_files(self) -> tuple[list[str], list[str]]:
        """Beside the shards: the files to copy, and the other weight files."""
        shards, local = self.shards(), self._local_files()
        own = {*shards, *([] if shards == [SINGLE] else [INDEX])}
        leave = set(filter(is_other_weights, {*local, *self.remote_files} - own))
        return sorted(local - leave - set(shards)), sorted(leave)

    def link_into(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(self.folder / name)

    def _local_files(self) -> set[str]:
        found = set()
        for root, folders, files in os.walk(self.folder, followlinks=True):
            folders[:] = [name for name in folders if name not in (".git", ".cache")]
            found |= {(Path(root) / file).relative_to(self.folder).as_posix() for file in files}
        return found


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def is_other_weights(name: str) -> bool:
    return matches(name, _WEIGHTS) and not matches(name, _PARTS)


def find_source(model: str, trusted: bool = False) -> Source:
    path = Path(model).expanduser()
    if path.is_dir():
        return Source(path.resolve(), None, trusted=trusted)
    if path.exists():
        raise SmoothError(f"model={model} is a file. Give the folder that holds config.json.")
    try:
        validate_repo_id(model)
    except HFValidationError:
        raise SmoothError(f"model={model}: there is no such folder.") from None
    small = [pattern for pattern in _WEIGHTS if pattern != "*.index.json"]
    try:
        with _hub_errors(model):
            folder = Path(huggingface_hub.snapshot_download(model, ignore_patterns=small))
    except SmoothError:
        # transformers caches only what it loads, and the hub calls such a snapshot incomplete.
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
        if not isinstance(cached, str):
            raise
        log.warning("The hub did not provide %s, so only its cached files are used.", model)
        return Source(Path(cached).parent, model, trusted=trusted)
    files: list[str] = []
    with suppress(SmoothError), _hub_errors(model):  # offline, the cache has all that there is
        files = huggingface_hub.list_repo_files(model, revision=folder.name)
    if parts := [name for name in files if matches(name, _PARTS)]:
        with _hub_errors(model):
            huggingface_hub.snapshot_download(model, revision=folder.name, allow_patterns=parts)
    return Source(folder, model, tuple(files), trusted)


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except NotASafetensorsRepoError:
        raise SmoothError(f"{repo} has no {SINGLE}. {CONVERT}") from None
    except Exception as error:  # the hub's client raises its transport's errors too
        cause = str(error).strip().partition("\n")[0][:200]
        raise SmoothError(
            f"model={repo} is not a folder, and the Hugging Face hub did not provide it ({cause}). "
            "Check the name, and log in with `hf auth login` if the model is gated."
        ) from None
