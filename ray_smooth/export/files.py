"""The files of an export: empty shards that converters fill, their index, and the config."""

import json
import math
import re
from pathlib import Path
from typing import Any

from ray_smooth.checkpoint.reader import Checkpoint, read_header
from ray_smooth.checkpoint.source import INDEX, SINGLE
from ray_smooth.export.selection import Selection
from ray_smooth.export.tensors import Described, Quantized
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.names import layer_of, stacks_of, unwrapped
from ray_smooth.plan.stacked import Shapes, whole_name
from ray_smooth.scales.quantizers import KV_CACHE, Quantizer
from ray_smooth.text import read_json


def create_shards(source: Checkpoint, quantized: Quantized, folder: Path) -> None:
    """One for each of the input's, with its header and its full length."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors: dict[str, Described] = {file: {} for file in source.files}
    widths = {"I8": 1, "F8_E4M3": 1, "F32": 4}
    for name, entry in source.entries.items():
        widths.setdefault(entry.dtype, entry.size // max(math.prod(entry.shape), 1))
        for own, (dtype, shape) in quantized.describe(name).items():
            whole, expert = whole_name(own)
            tensors[entry.file][whole] = dtype, shape if expert is None else (expert + 1, *shape)
    for file, described in tensors.items():
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types go first, so that every tensor is aligned.
        for name, (dtype, shape) in sorted(described.items(), key=lambda item: -widths[item[1][0]]):
            start, end = end, end + math.prod(shape) * widths[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as shard:
            shard.write(len(text).to_bytes(8, "little") + text)
            shard.truncate(8 + len(text) + end)


def open_shards(source: Checkpoint, layout: Layout, folder: Path) -> Checkpoint:
    entries = {name: e for file in source.files for name, e in read_header(folder / file).items()}
    return Checkpoint(folder, entries).unstack(layout.stacked)


def write_metadata(target: Checkpoint, original: Path, quantization: dict[str, Any]) -> None:
    """The config goes last: without it, no tool takes the folder for a model."""
    if target.files != [SINGLE]:
        files = {whole_name(name)[0]: entry.file for name, entry in target.entries.items()}
        index = {"metadata": {"total_size": target.size()}, "weight_map": files}
        (target.folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
    config = read_json(original / "config.json") | {"quantization_config": quantization}
    (target.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def quantization_config(selection: Selection, layout: Layout, shapes: Shapes) -> dict[str, Any]:
    from compressed_tensors import __version__
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        QuantizationScheme,
    )

    def described(quantizer: Quantizer, dynamic: bool) -> Any:
        kind, size = quantizer.granularity, quantizer.group_size
        fields = {
            "type": "int" if quantizer.type == "int8" else "float",
            "strategy": kind,
            "dynamic": dynamic,
            "group_size": size if kind == "group" else None,
            "block_structure": [size, size] if kind == "block" else None,
        }
        return QuantizationArgs.model_validate({"num_bits": 8, "symmetric": True, **fields})

    scheme = selection.scheme
    form = "int-quantized" if scheme.integer else "float-quantized"
    group = QuantizationScheme(
        targets=["Linear"],
        weights=described(scheme.weights, False),
        input_activations=described(scheme.activations, not scheme.static),
        format=form,
    )
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {"group_0": group},
            "format": form,
            "quantization_status": "compressed",
            "kv_cache_scheme": described(KV_CACHE, False) if selection.caches else None,
            "ignore": ignore_list(selection, layout, shapes),
        }
    )
    return config.model_dump(mode="json") | {"version": __version__}


def ignore_list(selection: Selection, layout: Layout, shapes: Shapes) -> list[str]:
    """Every matrix that stays as it is, under the names of the checkpoint and of each loader.

    Loaders rename prefixes, so most entries are patterns that leave the prefix open.
    """
    quantized = {projection.tensor for projection in selection.projections}
    layers = {layer.name: layer for layer in layout.layers}
    stacks = stacks_of(layout.layers)
    renamed = {projection.tensor: projection.address for projection in selection.ignored}
    routed = {p.tensor for p in selection.ignored if p.expert is not None}
    exact, open_ended = ["lm_head"], ["lm_head"]
    for name, shape in shapes.items():
        if name in quantized or len(shape) != 2 or not (name.endswith(".weight") or name in routed):
            continue
        module = name.removesuffix(".weight")
        if not (above := layer_of(module, stacks)):
            own = unwrapped(module.removeprefix(layout.prefix))
            # Loaders also rename the inside of a tower.
            tower = not any(
                layer.stack.startswith(own.partition(".")[0]) for layer in layers.values()
            )
            open_ended.append(own.partition(".")[0] if tower else own)
        elif not (layer := layers.get(above)):  # calibration never runs it
            open_ended.append(above.removeprefix(layout.prefix))
        else:
            inner = module.removeprefix(f"{above}.")
            names = [inner, renamed.get(name, inner)]
            if layer.bank and name in routed:
                names = [layer.bank.name.removeprefix(f"{layer.name}."), layer.bank.module]
            else:
                exact.append(module)
            if layer.bank and name == layer.bank.router_tensor:
                block = layer.bank.name.removeprefix(f"{layer.name}.").rpartition(".")[0]
                names += [layer.bank.router, f"{block}.gate"]
            open_ended += [f"{layer.stack}.{layer.index}.{own}" for own in names]
    patterns = [rf"re:(.*\.)?{re.escape(name)}(\..*)?$" for name in open_ended]
    return list(dict.fromkeys(exact + patterns))
