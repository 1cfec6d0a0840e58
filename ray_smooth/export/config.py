"""The config.json of an export, built with compressed-tensors' own classes."""

from typing import Any

from ray_smooth.export.selection import Selection
from ray_smooth.numbers.quantizers import KV_CACHE, Quantizer, Scheme
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.site import Projection
from ray_smooth.plan.spellings import ignore_list, target_list
from ray_smooth.plan.stacked import Shapes


def quantization_config(selection: Selection, layout: Layout, shapes: Shapes) -> dict[str, Any]:
    from compressed_tensors import __version__
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme

    members: dict[tuple[Scheme, str], list[Projection]] = {}
    # transformers decodes the experts by the first group that names any, so they go first.
    for projection in sorted(selection.projections, key=lambda p: p.expert is None):
        kind = selection.schemes[projection.module], selection.format(projection).packing.name
        members.setdefault(kind, []).append(projection)
    usual = max(members, key=lambda kind: sum(p.expert is None for p in members[kind]))
    groups = [
        QuantizationScheme(
            targets=["Linear"] if (scheme, packing) == usual else target_list(own),
            weights=arguments(scheme.weights),
            input_activations=scheme.activations and arguments(scheme.activations, inputs=True),
            format=packing,
        )
        for (scheme, packing), own in members.items()
    ]
    formats = {group.format for group in groups}
    config = QuantizationConfig.model_validate(
        {
            "config_groups": {f"group_{n}": group for n, group in enumerate(groups)},
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "kv_cache_scheme": arguments(KV_CACHE) if selection.caches else None,
            "ignore": ignore_list(layout, shapes, selection.ignored),
        }
    )
    return config.model_dump(mode="json") | {"version": __version__}


def arguments(quantizer: Quantizer, inputs: bool = False) -> Any:
    """compressed-tensors' description of a quantizer."""
    from compressed_tensors.quantization import QuantizationArgs

    kind, size = quantizer.granularity, quantizer.group_size
    fields: dict[str, Any] = {
        "num_bits": quantizer.levels.bits,
        "symmetric": True,
        "type": "int" if quantizer.levels.integer else "float",
        "strategy": kind,
        "dynamic": inputs and kind != "tensor",
        "group_size": size if kind == "group" else None,
        "block_structure": [size, size] if kind == "block" else None,
    }
    if (steps := quantizer.format.steps).has_global_scale:
        fields |= {"strategy": "tensor_group", "dynamic": inputs and "local"}
        fields |= dict.fromkeys(("scale_dtype", "zp_dtype"), steps.dtype)
    return QuantizationArgs.model_validate(fields)
