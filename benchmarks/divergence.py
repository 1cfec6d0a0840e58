"""KL divergence after int8, written without any of ray-smooth's own maths."""

import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def windows(tokenizer: Any, path: Path, count: int, length: int, parts: bool = False) -> Tensor:
    ids = torch.tensor(
        tokenizer(path.read_text(), add_special_tokens=False, verbose=False).input_ids
    )
    starts = torch.linspace(0, len(ids) - length, count).long()
    if parts:
        starts = torch.arange(count) * (len(ids) // count)
    return torch.stack([ids[start : start + length] for start in starts])


class Judge:
    """Compares quantized checkpoints with the original model, all in float32.

    An export is judged with its stored weights and static activation scales. Any other checkpoint
    is rounded to nearest, with static ranges from the calibration windows.
    """

    def __init__(self, original: Path, calibration_BT: Tensor, texts: Mapping[str, Tensor]) -> None:
        self._calibration_BT, self._texts = calibration_BT, texts
        model = _load(original)
        self._expected = {
            name: [_predict(model, ids) for ids in text] for name, text in texts.items()
        }

    def __call__(self, folder: Path, static: bool) -> dict[str, float]:
        model, exported = (
            _load(folder),
            "quantization_config" in (folder / "config.json").read_text(),
        )
        linears = [m for m in model.base_model.modules() if isinstance(m, nn.Linear | Conv1D)]
        scales = _input_scales(folder, model) if static and exported else {}
        ranges = self._ranges(model, linears) if static and not exported else {}
        for linear in linears:
            inputs = 0 if isinstance(linear, Conv1D) else 1
            if not exported:
                linear.weight.copy_(_int8(linear.weight, linear.weight.abs().amax(inputs, True)))
            if static and exported:
                linear.register_forward_pre_hook(partial(_round_to_scale, scales[linear]))
            else:
                linear.register_forward_pre_hook(partial(_round_input, ranges.get(linear)))
        for experts in (m for m in model.modules() if type(m).__name__.endswith("Experts")):
            assert not static, "no server takes static int8 experts"
            for weight in (experts.gate_up_proj, experts.down_proj):
                weight.copy_(_int8(weight, weight.abs().amax(2, keepdim=True)))
            # A cycle would keep every judged model in memory.
            experts.forward = partial(_rounded_experts, weakref.proxy(experts))
        found = {}
        for name, text in self._texts.items():
            pairs = zip(self._expected[name], (_predict(model, ids) for ids in text), strict=True)
            found[name] = sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(
                text
            )
        return found

    def _ranges(self, model: Any, linears: list[Any]) -> dict[nn.Module, float]:
        ranges = dict.fromkeys(linears, 0.0)

        def widen(linear: nn.Module, args: tuple[Tensor]) -> None:
            ranges[linear] = max(ranges[linear], float(args[0].abs().max()))

        hooks = [linear.register_forward_pre_hook(widen) for linear in linears]
        for ids_T in self._calibration_BT:
            model.base_model(ids_T[None], use_cache=False)
        for hook in hooks:
            hook.remove()
        return ranges


def _load(folder: Path) -> Any:
    """A dense int8 export comes with its own weights, restored."""
    config = AutoConfig.from_pretrained(folder)
    if not vars(config).pop("quantization_config", None):
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model.requires_grad_(False)
    stored = _tensors(folder)
    state = {
        k: v.float() * stored.get(f"{k}_scale", 1) for k, v in stored.items() if "_scale" not in k
    }
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = kind.from_pretrained(None, config=config, state_dict=state, dtype=torch.float32)
    return model.requires_grad_(False)


def _tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor that a checkpoint stores, by name."""
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def _input_scales(folder: Path, model: nn.Module) -> dict[nn.Module, float]:
    """The static activation scale that an export stores for each of the model's linears."""
    return {
        model.get_submodule(name.removesuffix(".input_scale")): float(tensor)
        for name, tensor in _tensors(folder).items()
        if name.endswith(".input_scale")
    }


def _predict(model: Any, ids_T: Tensor) -> Tensor:
    return torch.log_softmax(model(ids_T[None], use_cache=False).logits[0], -1)


def _rounded_experts(experts: Any, x_TH: Tensor, chosen_TK: Tensor, weights_TK: Tensor) -> Tensor:
    y_TH, x_TH = torch.zeros_like(x_TH), _round_input(None, experts, (x_TH,))
    for expert in chosen_TK.unique():
        token, slot = torch.where(chosen_TK == expert)
        gate, up = (x_TH[token] @ experts.gate_up_proj[expert].T).chunk(2, -1)
        hidden = _round_input(None, experts, (experts.act_fn(gate) * up,))
        y_TH[token] += hidden @ experts.down_proj[expert].T * weights_TK[token, slot, None]
    return y_TH


def _round_input(top: float | None, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    return _int8(
        args[0], args[0].abs().amax(-1, keepdim=True) if top is None else torch.tensor(top)
    )


def _round_to_scale(scale: float, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    """Rounds a linear's input with a stored scale, to all 256 levels as a server does."""
    return (args[0] / scale).round_().clamp_(-128, 127).mul_(scale)


def _int8(x: Tensor, top: Tensor) -> Tensor:
    step = top.clamp(min=1e-12) / 127
    return (x / step).round_().clamp_(-127, 127).mul_(step)
