"""How a checkpoint of any tool says that its activations are rounded."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ray_smooth.checkpoint.decoded import DecodedEntry
from ray_smooth.checkpoint.encodings import declared_encodings
from ray_smooth.checkpoint.shards import Entry, Shards
from ray_smooth.errors import SmoothError
from ray_smooth.export.kernels import as_computed
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.formats import FORMATS
from ray_smooth.numbers.quantizers import KV_CACHE, Quantizer, Scheme
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.site import Projection
from ray_smooth.utils.grouping import lists_by_key

Config = Mapping[str, Any]

_TYPES = {("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "nvfp4"}
_MX_TYPES = {("float", 8): "mxfp8", ("float", 4): "mxfp4"}
_AS_STORED = Quantizer("int8", "channel")  # it stands in: such weights are decoded, never rounded


def declared_selection(
    quantization: Config, layout: Layout, entries: Mapping[str, Entry]
) -> Selection:
    """The modules whose inputs are rounded, and any quantized cache. It reads no tensor."""
    groups, schemes = _groups(quantization), {}
    for projection in (*layout.projections, *layout.outer):
        entry = entries.get(projection.tensor)
        if isinstance(entry, DecodedEntry) and projection.outer != "embedding":
            group = _group_of(
                projection, [one for one in groups if entry.encoding in one["stored"]]
            )
            if group["scheme"].activations:
                schemes[projection.module] = as_computed(
                    group["scheme"], projection.expert is not None
                )
    cache = quantization.get("kv_cache_scheme")
    if cache and _quantizer(cache) != KV_CACHE:
        raise SmoothError("its KV cache has a scheme other than one static FP8 scale")
    return Selection(
        scheme=Scheme(None, _AS_STORED),
        schemes=schemes,
        projections=[p for p in (*layout.projections, *layout.outer) if p.module in schemes],
        ignored=(),
        caches=[tap for tap in layout.taps if cache and tap.role in ("k", "v")],
        shared_ranges=(),
        rounding="nearest",
    )


def declared_ranges(selection: Selection, stored: Shards) -> dict[str, float]:
    """Each static tap's range. As in vLLM, its readers or a layer's experts take the largest."""

    def read(name: str) -> float:
        if name not in stored.entries:
            raise SmoothError(f"{stored.folder} has static scales, and lacks {name}.")
        return float(stored.read(name).float().max())

    found = {
        tap.name: read(f"{tap.name}_scale") * KV_CACHE.levels.largest for tap in selection.caches
    }
    static = (p for p in selection.projections if selection.schemes[p.module].needs_range)
    # Modules of one unit and one name: a dense one alone, or the same matrix of all the experts.
    for readers in lists_by_key(
        ((p.unit, p.module.rpartition(".")[2]), p) for p in static
    ).values():
        inputs = selection.schemes[readers[0].module].activations
        assert inputs
        steps = inputs.format.steps
        ((key, at_one),) = steps.pack_input(torch.ones(1), inputs.levels).items()
        ratios = [read(f"{p.module}.{key}") / float(at_one) for p in readers]
        largest = 1 / min(ratios) if steps.has_global_scale else max(ratios)
        found |= {p.tap: max(largest, found.get(p.tap, 0)) for p in readers}
    return found


def _groups(quantization: Config) -> list[dict[str, Any]]:
    """Each has its `targets`, its `scheme`, and the encodings that its weights are `stored` in."""
    encodings = declared_encodings(quantization)
    if quantization["quant_method"] != "compressed-tensors":
        block, scheme = quantization.get("weight_block_size"), Scheme(None, _AS_STORED)
        if quantization["quant_method"] == "fp8" and block:
            scheme = Scheme(Quantizer("fp8", "group", block[1]), Quantizer("fp8", "block"))
        elif quantization["quant_method"] == "fp8":
            is_static = quantization.get("activation_scheme") == "static"
            scheme = Scheme(Quantizer("fp8", "tensor" if is_static else "token"), _AS_STORED)
        return [{"targets": [], "scheme": scheme, "stored": encodings}]
    groups = list((quantization.get("config_groups") or {}).values())
    if any(not one.get("weights") or one.get("output_activations") for one in groups):
        raise SmoothError("it rounds the activations of modules in a way that no server does")
    return [
        {"targets": group.get("targets", []), "scheme": _scheme(group), "stored": [encoding]}
        for group, encoding in zip(groups, encodings, strict=True)
    ]


def _scheme(group: Config) -> Scheme:
    if not (inputs := group.get("input_activations")):
        return Scheme(None, _AS_STORED)
    activations, weights = _quantizer(inputs), _AS_STORED
    if activations.granularity == "group":  # some kernels have their own rule for such steps
        weights = Quantizer(activations.type, "block" if activations.type == "fp8" else "group")
    return Scheme(activations, weights)


def _quantizer(arguments: Config) -> Quantizer:
    is_mx = "uint8" in str(arguments.get("scale_dtype"))
    kind = (_MX_TYPES if is_mx else _TYPES).get((arguments["type"], arguments["num_bits"]))
    strategy = arguments.get("strategy")
    granularity: Any = {"tensor_group": "group"}.get(str(strategy), strategy)
    if granularity == "tensor" and arguments.get("dynamic"):  # as vLLM runs it
        granularity = "token"
    if (
        not kind
        or granularity not in ("tensor", "token", "group")
        or arguments.get("symmetric") is False
    ):
        raise SmoothError("its activations are asymmetric, or in a format that ray-smooth lacks")
    return Quantizer(kind, granularity, FORMATS[kind].columns or arguments.get("group_size") or 128)


def _group_of(projection: Projection, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Of those whose weights it has, one that names it comes before one that names a class."""

    def names(target: str) -> bool:
        is_pattern = target.startswith("re:")
        return (
            bool(re.match(target[3:], projection.module))
            if is_pattern
            else target == projection.module
        )

    named = [one for one in groups if any(map(names, one["targets"]))]
    return (named or [one for one in groups if "Linear" in one["targets"]] or groups)[0]
