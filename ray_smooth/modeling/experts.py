"""Runs a layer's experts as grouped products, where the input of down can be seen."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ray_smooth.stats.experts import RoutedRows

_ALIGNMENT = 16  # bytes, of the rows that grouped_mm takes


def activations(
    x_TH: Tensor, experts_TK: Tensor, gate_up_EOH: Tensor, activate: Callable[[Tensor], Tensor]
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
    hidden_SC = activate(_grouped(x_TH[tokens_S], gate_up_EOH, ends_E))
    return RoutedRows(hidden_SC, experts_S[order_S], tokens_S), order_S, ends_E


def run_experts(
    module: Any,
    look: Callable[[RoutedRows], Tensor | None],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Stands in for the forward of transformers' experts. `look` may replace the input of down."""
    routed, order_S, ends_E = activations(
        hidden_states, top_k_index, module.gate_up_proj, module._apply_gate
    )
    changed_SC = look(routed)
    y_SH = _grouped(
        routed.hidden_SC if changed_SC is None else changed_SC, module.down_proj, ends_E
    )
    y_TKH = torch.empty_like(y_SH).index_copy_(0, order_S, y_SH).unflatten(0, top_k_index.shape)
    return (top_k_weights[:, None].to(y_SH.dtype) @ y_TKH)[:, 0]


def _grouped(x_SI: Tensor, weights_EOI: Tensor, ends_E: Tensor) -> Tensor:
    if missing := -x_SI.shape[1] % (_ALIGNMENT // x_SI.element_size()):
        x_SI, weights_EOI = (functional.pad(x, (0, missing)) for x in (x_SI, weights_EOI))
    return functional.grouped_mm(x_SI, weights_EOI.mT, offs=ends_E)
