"""Finds the user's model, on disk or on the hub, and knows which of its files are weights."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError, NotASafetensorsRepoError
from huggingface_hub.utils import TensorInfo, validate_repo_id  # type: ignore[attr-defined]

from ray_smooth.checkpoint.small_files import QUANTIZATION_KEYS, cleaned, small_files
from ray_smooth.errors import SmoothError
from ray_smooth.utils.files import matches
from ray_smooth.utils.notes import note
from ray_smooth.utils.text import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LEGACY, LEGACY_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"

# Weights in any form. A server might load such a file in place of the smoothed ones.
_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.npz"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.onnx.data", "*.tflite", "*.mlmodel", "*.nemo"),
    "*.index.json",
)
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
        for file in self.small_files():
            if (self.folder / file).is_symlink() and not (self.folder / file).exists():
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

    def declared_quantization(self) -> tuple[str, dict[str, Any]] | None:
        """The method that the model's files name, with its settings. The tensors may lack it."""
        if (self.folder / "hf_quant_config.json").exists():
            return "modelopt", {}
        for part in _parts(read_json(self.folder / "config.json")):
            for key in filter(part.get, QUANTIZATION_KEYS):
                settings = part[key] if isinstance(part[key], dict) else {}
                unnamed = "MLX" if key == "quantization" else "no known form"
                return str(settings.get("quant_method", unnamed)), settings
        return None

    def quantization(self) -> dict[str, Any] | None:
        """The config's `quantization_config`, if it is of a method that can be decoded."""
        method, settings = self.declared_quantization() or ("", {})
        if method in _DECODED and _has_online_transforms(settings):
            raise self.undecodable(f"{method} with online transforms")
        return settings if method in _DECODED else None

    def undecodable(self, method: str) -> SmoothError:
        return SmoothError(
            f"{self.repo or self.folder} is already quantized, in {method}. ray-smooth decodes "
            f"only {', '.join(_DECODED)}. Smooth the original model."
        )

    def plain_config(self) -> dict[str, Any]:
        """The content of config.json, as an unquantized result holds it."""
        path = self.folder / "config.json"
        return json.loads(clean) if (clean := cleaned(path)) else read_json(path)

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

    def small_files(self) -> list[str]:
        """The files that a result takes beside the shards."""
        found = small_files(self.folder, lambda inner: _children(self.folder / inner))
        return sorted(found | ({INDEX} if self.shards() != [SINGLE] else set()))

    def small_remote_files(self) -> list[str]:
        """Those of `small_files` that lie elsewhere, as far as the ones in the folder name them."""

        def children(inner: str) -> set[str]:
            parts = (name.rpartition("/") for name in self.remote_files)
            return {name for parent, _, name in parts if parent == inner}

        read = {INDEX, LEGACY_INDEX, "hf_quant_config.json", "adapter_config.json", "README.md"}
        return sorted(small_files(self.folder, children) | (read & children("")))

    def left_out(self) -> list[str]:
        """All else that lies beside config.json. A subfolder counts as one, and ends in a slash."""
        local = {f"{n}/" if (self.folder / n).is_dir() else n for n in _children(self.folder)}
        remote = {"".join(name.partition("/")[:2]) for name in self.remote_files}
        taken = {"".join(name.partition("/")[:2]) for name in (*self.small_files(), *self.shards())}
        return sorted((local | remote) - taken - {".git/", ".cache/"})

    def link_into(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(self.folder / name)


def _has_online_transforms(quantization: dict[str, Any]) -> bool:
    """A transform that has been multiplied into the weights leaves a server nothing to do."""
    transforms = quantization.get("transform_config")
    places = set(re.findall(r'"location": "(\w+)"', json.dumps(transforms)))
    return bool(transforms) and not (places and places <= {"weight_input", "weight_output"})


def _children(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()} if folder.is_dir() else set()


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [part for part in (config, config.get("text_config")) if isinstance(part, dict)]


def is_weights(name: str) -> bool:
    return matches(name, _WEIGHTS)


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
    try:
        with _hub_errors(model):
            folder = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
            files = tuple(huggingface_hub.list_repo_files(model, revision=folder.name))
    except SmoothError:
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
        if not isinstance(cached, str):
            raise
        note(f"The hub did not provide {model}, so only its cached files are used.")
        return Source(Path(cached).parent, model, trusted=trusted)
    source = Source(folder, model, files, trusted)
    while missing := [name for name in source.small_remote_files() if not (folder / name).exists()]:
        with _hub_errors(model):
            for name in missing:
                huggingface_hub.hf_hub_download(model, name, revision=folder.name)
    return source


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
