"""The config.json of an export, built with compressed-tensors' own classes."""

import json
from pathlib import Path
from typing import Any

from ray_smooth.export.formats import StoredFormat
from ray_smooth.export.selection import Selection
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.spellings import ignore_list
from ray_smooth.plan.stacked import Shapes
from ray_smooth.scales.quantizers import KV_CACHE, Quantizer
from ray_smooth.utils.text import read_json


def write_config(folder: Path, original: Path, quantization: dict[str, Any]) -> None:
    """Write the source's config.json, with the quantization added."""
    config = read_json(original / "config.json") | {"quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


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
            "num_bits": quantizer.numbers.bits,
            "symmetric": True,
            "type": "int" if quantizer.numbers.integer else "float",
            "strategy": kind,
            "dynamic": dynamic,
            "group_size": size if kind == "group" else None,
            "block_structure": [size, size] if kind == "block" else None,
        }
        return QuantizationArgs.model_validate(fields)

    scheme = selection.scheme
    form = StoredFormat(scheme.weights).name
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
            "ignore": ignore_list(layout, shapes, selection.ignored),
        }
    )
    return config.model_dump(mode="json") | {"version": __version__}
