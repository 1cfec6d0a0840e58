"""The config.json of an export, built with compressed-tensors' own classes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ray_smooth.export.selection import Selection
from ray_smooth.numbers.quantizers import KV_CACHE, Quantizer
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.site import Projection
from ray_smooth.plan.spellings import ConfigNames
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key


def export_config(
    plain: Mapping[str, Any], selection: Selection, layout: Layout, shapes: Shapes
) -> dict[str, Any]:
    """`plain` is the config of the unquantized model."""
    config = {**plain, "quantization_config": quantization_config(selection, layout, shapes)}
    if any(projection.is_end for projection in selection.outer):
        config["tie_word_embeddings"] = False
        if inner := plain.get("text_config"):
            config["text_config"] = inner | {"tie_word_embeddings": False}
    return config


def quantization_config(selection: Selection, layout: Layout, shapes: Shapes) -> dict[str, Any]:
    from compressed_tensors import __version__
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    schemes, names = selection.schemes, ConfigNames(layout, selection.projections)
    # transformers decodes the experts by the first group that names any, so they go first.
    ordered = sorted(selection.projections, key=lambda p: p.expert is None)
    words = {own: (str(own), own.weights.format.packing.name) for own in set(schemes.values())}
    members = lists_by_key(((*words[schemes[p.module]], p.is_end), p) for p in ordered).values()
    linear = (own for own in members if not own[0].is_end)

    def claim(own: Sequence[Projection]) -> tuple[bool, int]:
        """SGLang takes the size of FP8 blocks from the group that targets "Linear"."""
        dense = sum(p.expert is None for p in own)
        return dense > 0 and schemes[own[0].module].weights.granularity == "block", dense

    usual = max(linear, key=claim, default=None)
    groups = []
    for own in members:
        scheme = schemes[own[0].module]
        group = QuantizationScheme(
            targets=["Linear"] if own is usual else names.targets(own),
            weights=arguments(scheme.weights),
            input_activations=scheme.activations and arguments(scheme.activations, inputs=True),
            format=scheme.weights.format.packing.name,
        )
        groups.append(group)
    formats = {group.format for group in groups}
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "kv_cache_scheme": arguments(KV_CACHE) if selection.caches else None,
            "ignore": names.ignored(shapes, selection.ignored),
        }
    )
    return config.model_dump(mode="json") | {"version": __version__}


def arguments(quantizer: Quantizer, inputs: bool = False) -> Any:
    """compressed-tensors' description of a quantizer."""
    from compressed_tensors.quantization import QuantizationArgs

    kind, size = quantizer.granularity, quantizer.group_size
    fields: dict[str, Any] = {
        "num_bits": quantizer.levels.bits,
        "symmetric": not quantizer.format.zero_point,
        "type": "int" if quantizer.levels.integer else "float",
        "strategy": kind,
        "dynamic": inputs and kind != "tensor",
        "group_size": size if kind == "group" else None,
        "block_structure": [size, size] if kind == "block" else None,
    }
    if (steps := quantizer.format.steps).has_global_scale:
        fields |= {"strategy": "tensor_group", "dynamic": inputs and "local"}
    if steps.has_global_scale or steps.dtype == torch.uint8:
        fields |= dict.fromkeys(("scale_dtype", "zp_dtype"), steps.dtype)
    return QuantizationArgs.model_validate(fields)
