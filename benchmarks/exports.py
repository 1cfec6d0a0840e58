"""Runs a compressed-tensors export in float32, with none of ray-smooth's own code."""

import re
from collections.abc import Callable, Mapping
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
    groups = config.quantization_config["config_groups"].values()
    weight_only = not any(g["input_activations"] for g in groups if g["weights"]["num_bits"] == 4)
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
    for module, stored in modules.items():
        if found := _EXPERT.fullmatch(module):
            parts = experts.setdefault(found[1], {}).setdefault(found[3], {})
            parts[int(found[2])] = _decode(stored)
        else:
            state[f"{module}.weight"] = _decode(stored)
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
    roundings = {module: _rounding(stored, weight_only) for module, stored in modules.items()}
    return model.requires_grad_(False), roundings


def _decode(stored: Mapping[str, Tensor]) -> Tensor:
    levels = stored.get("weight_packed", stored.get("weight"))
    if levels.dtype == torch.uint8:
        levels = unpack_fp4_from_uint8(levels, len(levels), 2 * levels.shape[1], torch.float32)
    elif levels.dtype == torch.int32:
        levels = unpack_from_int32(levels, 4, stored["weight_shape"])
    steps = torch.atleast_2d(stored["weight_scale"].float() / stored.get("weight_global_scale", 1))
    for axis, size in enumerate(levels.shape):
        steps = steps.repeat_interleave(size // steps.shape[axis], axis)
    return levels.float() * steps


def _rounding(stored: Mapping[str, Tensor], weight_only: bool) -> Rounding:
    if "input_global_scale" in stored:
        return partial(_nvfp4, stored["input_global_scale"].float())
    if "weight_packed" in stored:
        return (lambda x: x) if weight_only else int8_per_token
    integer = stored["weight"].dtype == torch.int8
    if "input_scale" in stored:
        step = float(stored["input_scale"])
        if integer:  # to all 256 levels, as a server does
            return lambda x: (x / step).round_().clamp_(-128, 127).mul_(step)
        return lambda x: _fp8(x / step) * step
    if integer:
        return int8_per_token
    groups = stored["weight_scale"].shape[1]
    return lambda x: _fp8_per_token(x.unflatten(-1, (groups, -1))).flatten(-2)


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


def _nvfp4(scale: Tensor, x: Tensor) -> Tensor:
    sizes = x.abs().unflatten(-1, (-1, 16))
    steps = _fp8(sizes.amax(-1, keepdim=True) / 6 * scale) / scale
    levels = _FP4[torch.bucketize(sizes / steps.clamp(min=1e-30), (_FP4[1:] + _FP4[:-1]) / 2)]
    return (levels * steps).flatten(-2).copysign(x)
