"""Runs a layer's experts a few at a time, for a layer that no device could hold decoded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ray_smooth.modeling.experts import run_experts
from ray_smooth.modeling.hooks import StopForward
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.utils.patching import replaced

Look = Callable[[RoutedRows], None]  # is shown the inputs of the experts' down projections
Call = Sequence[Tensor]  # of the experts: the tokens, their chosen experts, and those ones' weights


class ExpertGroups:
    """Stands in for transformers' module of `experts`. `load` puts a group's weights there."""

    def __init__(
        self, experts: Any, groups: Iterable[range], load: Callable[[range], None]
    ) -> None:
        self._experts, self._groups, self._load = experts, groups, load
        self._forward = experts.forward

    def forward(self, *call: Tensor) -> Tensor:
        return self._run(call, None)

    def calls(self, passes: Iterable[object]) -> list[Call]:
        """What the experts are given in these forward passes, each of which ends there."""
        calls: list[Call] = []

        def stop(*call: Tensor) -> None:
            calls.append(call)
            raise StopForward

        with replaced(self._experts, "forward", stop):
            for _ in passes:
                pass
        return calls

    @contextmanager
    def answering(self, calls: Sequence[Call], look: Look | None) -> Iterator[None]:
        """Load each group once for all these calls. Within this, the same calls must come again."""
        joined, sizes = [torch.cat(x) for x in zip(*calls, strict=True)], [len(c[0]) for c in calls]
        hidden = _Hidden(joined[1].shape) if look else None
        outputs = iter(self._run(joined, hidden).split(sizes))
        seen = iter(hidden.values_TKC.split(sizes) if hidden else ())

        def answer(x_TH: Tensor, chosen_TK: Tensor, _: Tensor) -> Tensor:
            if look:
                slots_S = torch.arange(chosen_TK.numel(), device=x_TH.device)
                tokens_S = slots_S // chosen_TK.shape[1]
                look(RoutedRows(next(seen).flatten(0, 1), chosen_TK.flatten(), tokens_S))
            return next(outputs)

        with replaced(self._experts, "forward", answer):
            yield

    def _run(self, call: Call, hidden: "_Hidden | None") -> Tensor:
        x_TH, chosen_TK, weights_TK = call
        y_TKH = x_TH.new_zeros((*chosen_TK.shape, x_TH.shape[1]))
        for group in self._groups:
            places = torch.where((chosen_TK >= group.start) & (chosen_TK < group.stop))
            if not len(places[0]):
                continue
            forward = self._forward
            if hidden:
                forward = partial(run_experts, self._experts, partial(hidden.keep, places))
            routed = x_TH[places[0]], chosen_TK[places][:, None], weights_TK[places][:, None]
            # A backward pass loads the group again, so that no graph holds every expert.
            y_TKH[places] = checkpoint(
                self._run_group,
                forward,
                group,
                *routed,
                use_reentrant=False,
                preserve_rng_state=False,
            )
        return y_TKH.sum(1)

    def _run_group(
        self,
        forward: Callable[..., Tensor],
        group: range,
        x_SH: Tensor,
        chosen_S1: Tensor,
        weights_S1: Tensor,
    ) -> Tensor:
        self._load(group)
        with replaced(self._experts, "num_experts", len(group)):
            return forward(x_SH, chosen_S1 - group.start, weights_S1).to(x_SH.dtype)


class _Hidden:
    """Gathers the inputs of down from the groups, for each token and each of its experts."""

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape, self.values_TKC = shape, torch.empty(0)

    def keep(self, places: Sequence[Tensor], routed: RoutedRows) -> None:
        rows_SC = routed.hidden_SC
        if not len(self.values_TKC):
            self.values_TKC = rows_SC.new_zeros((*self._shape, rows_SC.shape[1]))
        self.values_TKC[tuple(axis[routed.tokens_S] for axis in places)] = rows_SC
