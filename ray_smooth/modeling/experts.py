"""Runs a layer's experts as grouped products, where the input of down can be seen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ray_smooth.stats.experts import RoutedRows
from ray_smooth.utils.patching import replaced

_ALIGNMENT = 16  # bytes, of the rows that grouped_mm takes
_MOST_GROUPS = 1023  # that it takes on a GPU


def activations(
    x_TH: Tensor,
    experts_TK: Tensor,
    gate_up_EOH: Tensor,
    bias_EO: Tensor | None,
    activate: Callable[[Tensor], Tensor],
) -> tuple[RoutedRows, Tensor, Tensor]:
    """Compute the input of each expert's down, in rows sorted by expert.

    Also returns each row's place in `experts_TK`, and where each expert's rows end.
    """
    count, slots = len(gate_up_EOH), experts_TK.shape[1]
    experts_S = experts_TK.flatten().long()
    experts_S = experts_S.masked_fill(experts_S >= count, -1)
    groups_S, order_S = experts_S.clamp(min=0).sort(stable=True)
    ends_E = torch.searchsorted(groups_S, torch.arange(1, count + 1, device=x_TH.device)).int()
    tokens_S = order_S // slots
    both_SO = _grouped(x_TH[tokens_S], gate_up_EOH, ends_E)
    hidden_SC = activate(both_SO if bias_EO is None else both_SO + bias_EO[groups_S])
    return RoutedRows(hidden_SC, experts_S[order_S], tokens_S), order_S, ends_E


def run_experts(
    module: Any,
    look: Callable[[RoutedRows], Tensor | None],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Stands in for the forward of transformers' experts. `look` may replace the input of down."""
    gated = hasattr(module, "gate_up_proj")
    first = _weight_and_bias(module, "gate_up_proj" if gated else "up_proj")
    activate = module._apply_gate if gated else module.act_fn
    routed, order_S, ends_E = activations(hidden_states, top_k_index, *first, activate)
    changed_SC = look(routed)
    down_EHC, bias_EH = _weight_and_bias(module, "down_proj")
    y_SH = _grouped(routed.hidden_SC if changed_SC is None else changed_SC, down_EHC, ends_E)
    if bias_EH is not None:
        y_SH += bias_EH[routed.experts_S]
    y_TKH = torch.empty_like(y_SH).index_copy_(0, order_S, y_SH).unflatten(0, top_k_index.shape)
    return (top_k_weights[:, None].to(y_SH.dtype) @ y_TKH)[:, 0]


@contextmanager
def given_routing(block: Any) -> Iterator[None]:
    """Make Llama 4's block call its experts as the others do: with the tokens and their routing.

    Its own forward gives each expert every token, multiplied by 0 unless it is routed there.
    """
    experts = block.experts

    def apply_gate(both_SO: Tensor) -> Tensor:
        gate_SC, up_SC = both_SO.chunk(2, -1)
        return experts.act_fn(gate_SC) * up_SC

    def forward(x_BTH: Tensor) -> tuple[Tensor, Tensor]:
        x_TH = x_BTH.flatten(0, -2)
        scores_TE, logits_TE = block.router(x_TH)
        score_T1, chosen_T1 = scores_TE.max(1, keepdim=True)
        y_TH = experts(x_TH * score_T1, chosen_T1, torch.ones_like(score_T1))
        return block.shared_expert(x_TH) + y_TH, logits_TE

    with (
        replaced(block, "forward", forward),
        replaced(experts, "forward", partial(run_experts, experts, lambda _: None)),
        replaced(experts, "_apply_gate", apply_gate),
        replaced(experts, "is_transposed", True),
    ):
        yield


def _weight_and_bias(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The stacked matrices as outputs by inputs, and any bias."""
    weights = getattr(module, name)
    transposed = getattr(module, "is_transposed", False)
    return weights.mT if transposed else weights, getattr(module, f"{name}_bias", None)


def _grouped(x_SI: Tensor, weights_EOI: Tensor, ends_E: Tensor) -> Tensor:
    if len(ends_E) > _MOST_GROUPS:
        half = len(ends_E) // 2
        rows = int(ends_E[half - 1])
        first_SO = _grouped(x_SI[:rows], weights_EOI[:half], ends_E[:half])
        return torch.cat(
            [first_SO, _grouped(x_SI[rows:], weights_EOI[half:], ends_E[half:] - rows)]
        )
    if missing := -x_SI.shape[1] % (_ALIGNMENT // x_SI.element_size()):
        x_SI, weights_EOI = (functional.pad(x, (0, missing)) for x in (x_SI, weights_EOI))
    return functional.grouped_mm(x_SI, weights_EOI.mT, offs=ends_E)
