"""Runs a compressed-tensors export in float32, with none of ray-smooth's own code."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import unpack_fp4_from_uint8, unpack_from_int32
from safetensors.torch import load_file
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

Rounding = Callable[[Tensor], Tensor]

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj")


def load_export(folder: Path) -> tuple[Any, dict[str, Rounding]]:
    """The model with its stored weights, and how each quantized module's input is rounded."""
    config = AutoConfig.from_pretrained(folder)
    groups = list(config.quantization_config["config_groups"].values())
    del config.quantization_config
    state = {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}
    modules: dict[str, dict[str, Tensor]] = {
        name.removesuffix(".weight_scale"): {} for name in state if name.endswith(".weight_scale")
    }
    for name in list(state):
        module, _, key = name.rpartition(".")
        if module in modules and key != "bias":
            modules[module][key] = state.pop(name)

    experts: dict[str, dict[str, dict[int, Tensor]]] = {}
    schemes = {module: _scheme(module, groups) for module in modules}
    for module, stored in modules.items():
        if found := _EXPERT.fullmatch(module):
            parts = experts.setdefault(found[1], {}).setdefault(found[3], {})
            parts[int(found[2])] = _decode(stored, schemes[module])
        else:
            state[f"{module}.weight"] = _decode(stored, schemes[module])
    while experts:
        name, parts = experts.popitem()
        gate, up, down = (
            torch.stack([w for _, w in sorted(parts[part].items())])
            for part in ("gate", "up", "down")
        )
        state |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    roundings = {name: _rounding(name, stored, schemes[name]) for name, stored in modules.items()}
    return model.requires_grad_(False), roundings


def _scheme(module: str, groups: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    def is_named(group: Mapping[str, Any]) -> bool:
        return any(re.match(target.removeprefix("re:"), module) for target in group["targets"])

    kind = "Embedding" if "embed" in module else "Linear"
    return next(filter(is_named, groups), None) or next(g for g in groups if kind in g["targets"])


def _decode(stored: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> Tensor:
    levels, steps = stored.get("weight_packed", stored.get("weight")), stored["weight_scale"]
    if levels.dtype == torch.uint8:
        levels = unpack_fp4_from_uint8(levels, len(levels), 2 * levels.shape[1], torch.float32)
    elif levels.dtype == torch.int32:
        levels = unpack_from_int32(levels, scheme["weights"]["num_bits"], stored["weight_shape"])
    steps = 2.0 ** (steps.float() - 127) if steps.dtype == torch.uint8 else steps.float()
    steps = torch.atleast_2d(steps / stored.get("weight_global_scale", 1))

    def spread(x: Tensor) -> Tensor:
        for axis, size in enumerate(levels.shape):
            x = x.repeat_interleave(size // x.shape[axis], axis)
        return x

    if "weight_zero_point" in stored:
        levels = levels - spread(unpack_from_int32(stored["weight_zero_point"], 4, steps.shape, 0))
    inputs = scheme["input_activations"]
    if inputs and (scheme["weights"]["type"], inputs["type"]) == ("int", "float"):
        # CUTLASS looks level x step up in a table of FP8 numbers.
        row = steps.amax(1, keepdim=True) / 448
        return _fp8(levels * spread(_fp8(_fp8(steps / row) / 8))) * row * 8
    return levels.float() * spread(steps)


def _rounding(module: str, stored: Mapping[str, Tensor], scheme: Mapping[str, Any]) -> Rounding:
    if not (inputs := scheme["input_activations"]):
        return lambda x: x
    if "input_global_scale" in stored:
        return partial(_nvfp4, stored["input_global_scale"].float())
    integer = inputs["type"] == "int"
    if "input_scale" in stored:
        step = float(stored["input_scale"])
        if integer:  # to all 256 levels, as a server does
            return lambda x: (x / step).round_().clamp_(-128, 127).mul_(step)
        return lambda x: _fp8(x / step) * step
    if inputs["strategy"] == "token":
        return int8_per_token if integer else _fp8_per_token
    if inputs["num_bits"] == 8:
        return partial(_by_powers_of_two, _fp8, inputs["group_size"], 448)
    # FlashInfer cuts no value. CUTLASS, which runs the experts, cuts those below 7.
    return partial(_by_powers_of_two, _fp4, 32, 7 if _EXPERT.fullmatch(module) else 6)


def _by_powers_of_two(rounding: Rounding, size: int, reach: float, x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, size))
    steps = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-20) / reach).log2().ceil().exp2()
    return (rounding(groups / steps) * steps).flatten(-2)


def int8(x: Tensor, top: Tensor) -> Tensor:
    step = top.clamp(min=1e-12) / 127
    return (x / step).round_().clamp_(-127, 127).mul_(step)


def int8_per_token(x: Tensor) -> Tensor:
    return int8(x, x.abs().amax(-1, keepdim=True))


def _fp8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _fp8_per_token(x: Tensor) -> Tensor:
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return _fp8(x / step) * step


def _fp4(x: Tensor) -> Tensor:
    return _FP4[torch.bucketize(x.abs(), (_FP4[1:] + _FP4[:-1]) / 2)].copysign(x)


def _nvfp4(scale: Tensor, x: Tensor) -> Tensor:
    groups = x.unflatten(-1, (-1, 16))
    steps = _fp8(groups.abs().amax(-1, keepdim=True) / 6 * scale) / scale
    return (_fp4(groups / steps.clamp(min=1e-30)) * steps).flatten(-2)
