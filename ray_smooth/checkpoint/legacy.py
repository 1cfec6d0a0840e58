"""Turns old .bin weights into safetensors for the length of a run. No pickled code is run."""

import json
import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from ray_smooth.checkpoint.shards import refuse_absent
from ray_smooth.checkpoint.source import INDEX, LEGACY_INDEX, SINGLE, Source
from ray_smooth.errors import SmoothError

log = logging.getLogger(__name__)


@contextmanager
def as_safetensors(source: Source, folder: Path) -> Iterator[Source]:
    """The same model in `folder`, which is removed afterwards."""
    shutil.rmtree(folder, ignore_errors=True)
    try:
        source.fetch_weights()
        log.info("Converting .bin weights to safetensors, in %s.", folder)
        code = (path.name for path in source.folder.glob("*.py"))  # all of it is in the fingerprint
        source.link_into(folder, {*source.small_files(), *code})
        _convert(source, folder)
        yield replace(source, folder=folder, repo=None, remote_files=tuple(source.left_out()))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _convert(source: Source, folder: Path) -> None:
    shards, size = source.legacy_shards(), 0
    files: dict[str, str] = {}
    promised = source.weight_map(LEGACY_INDEX) if len(shards) > 1 else {}
    for number, shard in enumerate(shards, 1):
        path, tensors = source.folder / shard, _load(source.folder / shard)
        if missing := [n for n, file in promised.items() if file == shard and n not in tensors]:
            index = source.folder / LEGACY_INDEX
            raise SmoothError(f"{index} puts {missing[0]} in {shard}, which lacks it.")
        name = SINGLE if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        try:
            save_file(tensors, folder / name, {"format": "pt"})
        except (SafetensorError, KeyError, ValueError) as error:
            raise SmoothError(f"Cannot write {path} as {folder / name}: {error}") from None
        shutil.copymode(path, folder / name)
        # With the original's time, every conversion has the same fingerprint.
        os.utime(folder / name, ns=(path.stat().st_mtime_ns,) * 2)
        files |= dict.fromkeys(tensors, name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(shards) > 1:  # in the tensors' own order, since stored results have a copy of it
        content = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(content, indent=2) + "\n")


def _load(path: Path) -> dict[str, torch.Tensor]:
    refuse_absent(path)
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle raises anything
        raise SmoothError(
            f"{path} is truncated or damaged, or holds code beside its weights "
            f"({type(error).__name__}). Download it again, or find its safetensors."
        ) from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in state.items()
    ):
        raise SmoothError(f"{path} must hold tensors by name, as save_pretrained writes them.")
    seen, tensors = set(), {}
    for name, tensor in state.items():
        storage = tensor.untyped_storage()
        shares = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        tensors[name] = (tensor.clone() if shares else tensor).contiguous()
        seen.add(storage.data_ptr())
    return tensors
