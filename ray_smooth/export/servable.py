"""Refuses an export that vLLM could not load, and names a setting that works."""

from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.configs import loads_only_stacked_experts
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.plan.stacked import Shapes

# What vLLM has kernels for: the type and granularity of the activations, and of the weights.
_FOUR_BITS = {
    (None, "int4 group"),
    ("int8 token", "int4 group"),
    (None, "nvfp4 group"),
    ("nvfp4 group", "nvfp4 group"),
}
_EXPERTS = _FOUR_BITS | {
    ("int8 token", "int8 channel"),
    ("fp8 token", "fp8 channel"),
    ("fp8 tensor", "fp8 tensor"),
    ("fp8 group", "fp8 block"),
}
_LINEAR = _EXPERTS | {
    (f"{kind} {activations}", f"{kind} {weights}")
    for kind in ("int8", "fp8")
    for activations in ("token", "tensor")
    for weights in ("channel", "tensor")
}
_INT4_GROUPS = (32, 64, 128)


def check_exportable(
    selection: Selection, taps: Iterable[Tap], shapes: Shapes, observed: Collection[str]
) -> None:
    schemes = selection.schemes
    _check_llama4(selection, taps)
    for projection in selection.projections:
        scheme, inputs = schemes[projection.module], projection.shape(shapes)[1]
        _check_kernel(projection, scheme)
        size = scheme.weights.columns
        if scheme.weights.type == "int4" and (size not in _INT4_GROUPS or inputs % size):
            raise _wrong_int4_group(selection, shapes, projection)
        if size and inputs % size:
            raise SmoothError(
                f"{projection.module} has {inputs} inputs, which vLLM cannot cut into groups of "
                f"{size}. Use quant=fp8_dynamic."
            )
    for one, after in pairwise(selection.projections):
        rows = one.shape(shapes)[0]
        if one.fused == after.fused and rows % (schemes[one.module].weights.rows or 1):
            raise SmoothError(
                f"{one.module} has {rows} outputs, so its blocks would run into {after.module}, "
                "which vLLM fuses with it. Use quant=fp8_dynamic."
            )
    if reason := selection.unobserved(observed):
        raise SmoothError(reason)


def loader_warnings(selection: Selection, config: Any) -> list[str]:
    """The loaders that cannot take the export's experts. `config` is the language model's."""
    routed = {selection.schemes[p.module] for p in selection.projections if p.expert is not None}
    warnings = []
    if any(scheme.weights.type == "int4" and scheme.activations for scheme in routed):
        warnings.append(
            "vLLM 0.32 runs experts in w4a8 only on Arm CPUs. For GPUs, add quant.experts=w4a16."
        )
    unquantized = any(p.expert is not None for p in selection.ignored)
    if len(routed) > 1 or (routed and unquantized):
        warnings.append(
            "Serve this export with vLLM. Its layers' experts differ in scheme, and transformers "
            "5.19 loads them all in one way, or fills them with random values."
        )
    elif any(scheme.weights.type == "nvfp4" for scheme in routed):
        warnings.append(
            "Serve this export with vLLM. transformers 5.19 ignores the global scales of NVFP4 "
            "experts, and so computes with wrong weights."
        )
    elif (routed and loads_only_stacked_experts(config)) or _weighing(selection.ignored):
        warnings.append(
            "Serve this export with vLLM. transformers 5.19 looks for this family's experts under "
            "other names, and fills them with random values."
        )
    return warnings


def _weighing(projections: Iterable[Projection]) -> list[Projection]:
    """Those of Llama 4's routed experts."""
    routed = (p for p in projections if p.expert is not None)
    return [p for p in routed if p.layer.experts and p.layer.experts.weighs_input]


def _check_llama4(selection: Selection, taps: Iterable[Tap]) -> None:
    if (ignored := _weighing(selection.ignored)) and _weighing(selection.projections):
        raise SmoothError(
            f"{ignored[0].module} stays unquantized, while other experts do not. vLLM loads "
            "Llama 4 only if all its routed experts are quantized, or none."
        )
    reordered = (tap.projected_by for tap in taps if tap.vllm and tap.vllm.unzipped)
    for projection in (p for name in reordered for p in selection.by_tensor.get(name or "", ())):
        if selection.schemes[projection.module].weights.granularity == "block":
            raise SmoothError(
                f"vLLM reorders the rows of {projection.module} as it loads them, which it cannot "
                "do in blocks. Use quant=fp8_dynamic."
            )


def _check_kernel(projection: Projection, scheme: Scheme) -> None:
    sides = scheme.activations, scheme.weights
    kernel = tuple(side and f"{side.type} {side.granularity}" for side in sides)
    if kernel not in _LINEAR:
        raise SmoothError(f"vLLM cannot load {scheme}. Export one of the quant= presets.")
    routed = projection.expert is not None
    if routed and kernel not in _EXPERTS:
        raise SmoothError(
            f"vLLM cannot load experts with {scheme}. Use quant=int8_dynamic or an FP8 preset, "
            "or leave the experts out with 'quant.ignore=[*.experts]'."
        )
    if projection.layer.experts and projection.layer.experts.biased and routed:
        raise SmoothError(
            "vLLM cannot load quantized experts that have biases, as gpt-oss's do, from "
            "compressed-tensors' form. Leave the experts out with 'quant.ignore=[*.experts]'."
        )
    if projection.transposed and not routed:  # experts are exported one by one, in the usual way
        raise SmoothError(
            f"compressed-tensors has no form for transposed weights such as {projection.tensor}"
            ". Give model/ to another quantizer."
        )


def _wrong_int4_group(selection: Selection, shapes: Shapes, projection: Projection) -> SmoothError:
    weights = selection.schemes[projection.module].weights
    alike = (p for p in selection.projections if selection.schemes[p.module].weights == weights)
    widths = {p.shape(shapes)[1] for p in alike}
    sizes = [size for size in _INT4_GROUPS if not any(width % size for width in widths)]
    cure = "Leave such modules out with quant.ignore, or use quant=fp8_dynamic."
    if sizes:
        cure = f"Set quant.group_size={min(sizes, key=lambda n: abs(n - weights.group_size))}."
    return SmoothError(
        "vLLM's int4 kernels take groups of 32, 64 or 128 that divide a module's inputs. "
        f"{projection.module} has {projection.shape(shapes)[1]} inputs, and quant.group_size is "
        f"{weights.group_size}. {cure}"
    )
