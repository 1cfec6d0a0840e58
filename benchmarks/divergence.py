"""KL divergence after quantization, written without any of ray-smooth's own maths."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product, zip_longest
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from benchmarks.exports import Rounding, int8, int8_per_token, load_export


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
    is rounded to the nearest int8, with static ranges from the calibration windows.
    `starts` has the first position to score in each sequence, if that is not 0.
    """

    def __init__(
        self,
        original: Path,
        calibration_BT: Tensor,
        texts: Mapping[str, Tensor | Sequence[Tensor]],
        starts: Sequence[int] = (),
    ) -> None:
        self._calibration_BT, self._texts, self._starts = calibration_BT, texts, starts
        model = _load(original)
        self._expected = {name: list(self._predict(model, text)) for name, text in texts.items()}

    def __call__(self, folder: Path, static: bool) -> dict[str, float]:
        exported = "quantization_config" in (folder / "config.json").read_text()
        model, roundings = load_export(folder) if exported else self._in_int8(folder, static)
        for name, module in model.named_modules():
            if name in roundings:
                module.register_forward_pre_hook(partial(_round_input, roundings[name]))
            elif f"{name}.0.down_proj" in roundings:
                # A cycle would keep every judged model in memory.
                module.forward = partial(_rounded_experts, weakref.proxy(module), name, roundings)
        found = {}
        for name, text in self._texts.items():
            pairs = zip(self._expected[name], self._predict(model, text), strict=True)
            found[name] = fmean(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs)
        return found

    def _predict(self, model: Any, text: Iterable[Tensor]) -> Iterator[Tensor]:
        for ids_T, start in zip_longest(text, self._starts, fillvalue=0):
            yield torch.log_softmax(model(ids_T[None], use_cache=False).logits[0, start:], -1)

    def _in_int8(self, folder: Path, static: bool) -> tuple[Any, dict[str, Rounding]]:
        model, roundings = _load(folder), {}
        modules = dict(model.base_model.named_modules(prefix=model.base_model_prefix))
        linears = [m for m in modules.values() if isinstance(m, nn.Linear | Conv1D)]
        ranges = self._ranges(model, linears) if static else {}
        for name, module in modules.items():
            if isinstance(module, nn.Linear | Conv1D):
                inputs = 0 if isinstance(module, Conv1D) else 1
                module.weight.copy_(int8(module.weight, module.weight.abs().amax(inputs, True)))
                top = torch.tensor(ranges.get(module, 0.0))
                roundings[name] = partial(int8, top=top) if static else int8_per_token
            elif type(module).__name__.endswith("Experts"):
                assert not static, "no server takes static int8 experts"
                for weight in (module.gate_up_proj, module.down_proj):
                    weight.copy_(int8(weight, weight.abs().amax(2, keepdim=True)))
                for expert, part in product(range(len(module.down_proj)), ("gate", "down")):
                    roundings[f"{name}.{expert}.{part}_proj"] = int8_per_token
        return model, roundings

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
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def _rounded_experts(
    experts: Any,
    name: str,
    roundings: Mapping[str, Rounding],
    x_TH: Tensor,
    chosen_TK: Tensor,
    weights_TK: Tensor,
) -> Tensor:
    y_TH = torch.zeros_like(x_TH)
    for expert in chosen_TK.unique().tolist():
        token, slot = torch.where(chosen_TK == expert)
        x_SH = roundings[f"{name}.{expert}.gate_proj"](x_TH[token])
        gate, up = (x_SH @ experts.gate_up_proj[expert].T).chunk(2, -1)
        hidden = roundings[f"{name}.{expert}.down_proj"](experts.act_fn(gate) * up)
        y_TH[token] += hidden @ experts.down_proj[expert].T * weights_TK[token, slot, None]
    return y_TH


def _round_input(rounding: Rounding, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    return rounding(args[0])
