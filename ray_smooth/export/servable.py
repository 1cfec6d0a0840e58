"""Refuses an export that vLLM could not load, and names a setting that works."""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.export.kernels import Kernel, find_kernel
from ray_smooth.export.selection import Selection
from ray_smooth.numbers.quantizers import Scheme
from ray_smooth.plan.configs import loads_only_stacked_experts
from ray_smooth.plan.experts import must_stay_quantized
from ray_smooth.plan.servers import vllm_quantizes
from ray_smooth.plan.site import Projection, Tap
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key


def check_exportable(
    selection: Selection,
    taps: Iterable[Tap],
    shapes: Shapes,
    observed: Collection[str],
    config: Any,
) -> None:
    schemes = selection.schemes
    _check_llama4(selection, taps)
    for projection in selection.outer:
        _check_outer(projection, schemes[projection.module], config)
    for projection in selection.projections:
        scheme, inputs = schemes[projection.module], projection.shape(shapes)[1]
        sizes, size = _kernel(projection, scheme).group_sizes, scheme.weights.columns
        if sizes and size and (size not in sizes or inputs % size):
            raise _wrong_group(selection, shapes, projection, sizes)
        if size and inputs % size:
            raise SmoothError(
                f"{projection.module} has {inputs} inputs, which vLLM cannot cut into groups of "
                f"{size}. Use quant=fp8_dynamic."
            )
    _check_multiples(selection, shapes)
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
    """The loaders that cannot take the export. `config` is the language model's."""
    routed = {selection.schemes[p.module] for p in selection.projections if p.expert is not None}
    warnings = []
    if any(kernel.routed and not kernel.vllm.has_gpus for kernel in selection.kernels):
        warnings.append("vLLM runs experts in w4a8 only on Arm CPUs. For GPUs, drop quant.experts.")
    if any(p.outer == "embedding" for p in selection.outer):
        warnings.append("Serve this export with vLLM. transformers cannot load its embedding.")
    unquantized = any(p.expert is not None for p in selection.ignored)
    if any(p.is_biased_expert for p in selection.projections):
        warnings.append(
            "Serve this export with vLLM 0.36 or later. Others know its experts by other names."
        )
    elif len(routed) > 1 or (routed and unquantized):
        warnings.append(
            "Serve this export with vLLM. Its layers' experts differ in scheme, and transformers "
            "loads them all in one way, or fills them with random values."
        )
    elif any(scheme.weights.format.steps.has_global_scale for scheme in routed):
        warnings.append(
            "Serve this export with vLLM. transformers ignores the global scales of NVFP4 "
            "experts, and so computes with wrong weights."
        )
    elif (routed and loads_only_stacked_experts(config)) or any(
        map(must_stay_quantized, selection.ignored)
    ):
        warnings.append(
            "Serve this export with vLLM. transformers looks for this family's experts under "
            "other names, and fills them with random values."
        )
    return warnings


def _check_outer(projection: Projection, scheme: Scheme, config: Any) -> None:
    module, weights = projection.module, scheme.weights
    if projection.outer and not vllm_quantizes(config, projection.outer):
        raise SmoothError(
            f"vLLM is not known to give {module} a scheme in this family. "
            "Remove it from quant.per_module."
        )
    is_plain = weights.levels.integer and not (scheme.activations or weights.format.zero_point)
    if projection.outer == "embedding" and not is_plain:
        raise SmoothError(f"vLLM takes an embedding only in w8a16 or w4a16. Give {module} either.")
    if projection.outer == "head" and weights.granularity == "block":
        raise SmoothError(f"No server takes {module} in FP8 blocks. Give it fp8_dynamic.")


def _check_multiples(selection: Selection, shapes: Shapes) -> None:
    for some in lists_by_key((p.fused, p) for p in selection.projections).values():
        scheme, sizes = selection.schemes[some[0].module], [p.shape(shapes) for p in some]
        outputs, inputs = sum(rows for rows, _ in sizes), sizes[0][1]
        multiple = _kernel(some[0], scheme).multiple
        if outputs % multiple or inputs % multiple:
            raise SmoothError(
                f"{some[0].module}, with all that vLLM fuses with it, has {outputs} outputs and "
                f"{inputs} inputs. For {scheme}, {multiple} must divide both. Give such modules "
                "w4a16 in quant.per_module."
            )


def _check_llama4(selection: Selection, taps: Iterable[Tap]) -> None:
    ignored = next(filter(must_stay_quantized, selection.ignored), None)
    if ignored and any(map(must_stay_quantized, selection.projections)):
        raise SmoothError(
            f"{ignored.module} stays unquantized, while other experts do not. vLLM loads "
            "Llama 4 only if all its routed experts are quantized, or none."
        )
    reordered = (tap.projected_by for tap in taps if tap.vllm and tap.vllm.unzipped)
    for projection in (p for name in reordered for p in selection.by_tensor.get(name or "", ())):
        if selection.schemes[projection.module].weights.granularity == "block":
            raise SmoothError(
                f"vLLM reorders the rows of {projection.module} as it loads them, which it cannot "
                "do in blocks. Use quant=fp8_dynamic."
            )


def _kernel(projection: Projection, scheme: Scheme) -> Kernel:
    if not find_kernel(scheme, routed=False):
        raise SmoothError(f"vLLM cannot load {scheme}. Export one of the quant= presets.")
    routed = projection.expert is not None
    if not (kernel := find_kernel(scheme, routed)):
        raise SmoothError(
            f"vLLM cannot load experts with {scheme}. Use quant=int8_dynamic or an FP8 preset, "
            "or leave the experts out with 'quant.ignore=[*.experts]'."
        )
    if projection.is_biased_expert and not kernel.biased:
        raise SmoothError(
            "vLLM loads experts that have biases, as gpt-oss's do, only in MXFP4 or int4. Add "
            "quant.experts=mxfp4a16 or w4a16, or leave them out with 'quant.ignore=[*.experts]'."
        )
    if projection.transposed and not routed:  # experts are exported one by one, in the usual way
        raise SmoothError(
            f"compressed-tensors has no form for transposed weights such as {projection.tensor}"
            ". Give model/ to another quantizer."
        )
    return kernel


def _wrong_group(
    selection: Selection, shapes: Shapes, projection: Projection, allowed: Sequence[int]
) -> SmoothError:
    weights = selection.schemes[projection.module].weights
    alike = (p for p in selection.projections if selection.schemes[p.module].weights == weights)
    widths = {p.shape(shapes)[1] for p in alike}
    sizes = [size for size in allowed if not any(width % size for width in widths)]
    cure = "Leave such modules out with quant.ignore, or use quant=fp8_dynamic."
    if sizes:
        cure = f"Set quant.group_size={min(sizes, key=lambda n: abs(n - weights.group_size))}."
    return SmoothError(
        f"vLLM's {weights.type} kernels take groups of {', '.join(map(str, allowed[:-1]))} or "
        f"{allowed[-1]} that divide a module's inputs. {projection.module} has "
        f"{projection.shape(shapes)[1]} inputs, and quant.group_size is {weights.group_size}. "
        f"{cure}"
    )
