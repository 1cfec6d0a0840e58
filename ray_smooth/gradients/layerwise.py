"""The backward walk's two visits to a layer: one saves its inputs, and the other uses them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import SmoothError
from ray_smooth.gradients.probes import Probe, probing
from ray_smooth.gradients.sums import (
    ROW_DTYPE,
    CostedRows,
    Covariance,
    by_expert,
    capped,
    costs,
    weighed,
)
from ray_smooth.gradients.text import Padded
from ray_smooth.plan.site import Layer, Projection
from ray_smooth.plan.sizes import LOGITS_BLOCK
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.stats.gradients import HEAD_FILE, HEAD_ROWS, gradients_file, row_tensors
from ray_smooth.stats.rows import save_tensors
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.model import Form, StreamedModel
from ray_smooth.streaming.states import Batch, State, States, moved
from ray_smooth.streaming.walk import LoadedLayer, gradients_in, tracked
from ray_smooth.streaming.workspace import Visit, Workspace
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.files import list_files
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.keeping import keep, kept


@dataclass(frozen=True)
class Course:
    """What all the visits share. `inputs` is the folder for what the way back needs."""

    lanes: Mapping[str, Padded]
    dtype: torch.dtype
    seed: int
    expert_rows: int
    inputs: Path
    stats: Path

    def file(self, layer: Layer, lane: str) -> Path:
        return self.inputs / f"{layer.name} {lane}"


class Forward(Visit):
    def __init__(self, source: LayeredModel, layer: Layer, course: Course) -> None:
        self._source, self._layer, self._course = source.only(layer), layer, course

    def reads(self) -> Sequence[Shards]:
        return [self._source.weights[self._layer.name].shards]

    def advance(self, space: Workspace, lane: str, state: State | None) -> State:
        course, routed = self._course, dict[str, Tensor]()

        def look(rows: RoutedRows) -> None:
            hidden_SC = rows.hidden_SC.to(ROW_DTYPE)
            routed.update(hidden=hidden_SC, experts=rows.experts_S, tokens=rows.tokens_S)

        layer, batch = self._loaded(space), course.lanes[lane].inputs(space.device)
        form = Form(look=look if course.expert_rows else None)
        (after,) = layer.pass_on([batch], [state or {}], form)
        keep(course.file(self._layer, lane), {"state": state or {}, "routed": moved(routed, CPU)})
        return after

    def finish(self, space: Workspace) -> Any:
        return {}

    def _loaded(self, space: Workspace) -> LoadedLayer:
        return space.loaded(self._source, self._layer, self._course.dtype)


class Backward(Forward):
    """The last layer's goes forward too, and starts the gradients at the logits."""

    def __init__(
        self, source: LayeredModel, layer: Layer, course: Course, linears: Sequence[Projection]
    ) -> None:
        """`linears` are the layer's dense projections, and the first of its experts'."""
        super().__init__(source, layer, course)
        self._readers = lists_by_key((p.tap, p) for p in linears if p.expert is None)
        self._experts_tap = next((p.tap for p in linears if p.expert is not None), None)
        self._modules = {tap: [p.address for p in some] for tap, some in self._readers.items()}
        if layer.experts and self._experts_tap:
            self._modules.setdefault(self._experts_tap, []).append(layer.experts.module)
        self._input_costs: defaultdict[str, Any] = defaultdict(int)
        self._rows: defaultdict[str, CostedRows] = defaultdict(CostedRows)
        self._sums: defaultdict[str, Covariance] = defaultdict(Covariance)
        self._widths: dict[str, dict[str, int]] = {}
        self._experts: list[Tensor] = []
        self._head_rows: list[Tensor] = []

    def advance(self, space: Workspace, lane: str, state: State | None) -> State:
        layer, text = self._loaded(space), self._course.lanes[lane]
        batch = text.inputs(space.device)
        if self._layer == self._source.layers[-1]:
            last = moved(super().advance(space, lane, state), space.device)
            seed = self._course.seed + int(lane)
            state = _from_logits(layer.model, batch, last, text, seed, self._head_rows)
        if (saved := kept(path := self._course.file(self._layer, lane))) is None:
            raise SmoothError(f"{path} is missing or damaged. Delete its folder, and run again.")
        states, gradients = States([batch], [saved["state"]]), States([batch], [state or {}])
        probes = {address: Probe() for some in self._modules.values() for address in some}
        ((_, earlier),) = layer.backward(states, gradients, Form(hooks=partial(probing, probes)))
        is_first_T, is_later_T = text.kinds(space.device)
        for tap in self._modules:
            self._add_tap(tap, probes, is_first_T, is_later_T)
        if self._experts_tap:
            self._add_downs(probes, moved(saved["routed"], space.device), is_first_T, is_later_T)
        return moved(earlier, CPU)

    def _add_tap(
        self, tap: str, probes: Mapping[str, Probe], is_first_T: Tensor, is_later_T: Tensor
    ) -> None:
        """A token's cost is its |g|² at the outputs of the tap's readers.

        Experts hide those of their gates and ups, so there it is that at their input. The one at
        their output will not do: an expert can turn a small error into a huge one.
        """
        own, real_T = [probes[address] for address in self._modules[tap]], is_first_T | is_later_T
        x_TC, g_TC = own[0].arguments[0], reduce(torch.add, (probe.at_input for probe in own))
        input_cost_T = cost_T = costs(g_TC)
        self._input_costs[tap] += capped(g_TC, input_cost_T, is_later_T).square_().sum(0)
        if readers := self._readers.get(tap):
            found = {p.tensor: probes[p.address].at_output for p in readers}
            g_TO = torch.cat([*found.values()], 1)
            cost_T = costs(g_TO)
            self._sums[tap].add(capped(g_TO, cost_T, is_later_T), x_TC.shape[1])
            self._widths[tap] = {tensor: g.shape[1] for tensor, g in found.items()}
        cost_T = input_cost_T if tap == self._experts_tap else cost_T
        self._rows[tap].add(x_TC.to(ROW_DTYPE)[real_T], cost_T[real_T], is_first_T[real_T])

    def _add_downs(
        self,
        probes: Mapping[str, Probe],
        routed: Mapping[str, Tensor],
        is_first_T: Tensor,
        is_later_T: Tensor,
    ) -> None:
        """Each expert's down has the gradient of their sum, times its router's weight."""
        experts, real_T = self._layer.experts, is_first_T | is_later_T
        assert experts
        x_TH, chosen_TK, weights_TK = probes[experts.module].arguments
        g_TH, squares_TK = probes[experts.module].at_output, weights_TK.float().square()
        cost_T, squares_T = costs(g_TH), squares_TK.sum(1)
        downs_TH = capped(g_TH * squares_T.sqrt()[:, None], cost_T * squares_T, is_later_T)
        self._sums[experts.name].add(downs_TH, x_TH.shape[1])
        self._widths[experts.name] = {experts.name: g_TH.shape[1]}
        if routed:
            real_S = real_T[routed["tokens"]] & (routed["experts"] >= 0)
            hidden_SC, experts_S, tokens_S = (routed[key][real_S] for key in routed)
            own_SK = squares_TK[tokens_S] * (chosen_TK[tokens_S] == experts_S[:, None])
            cost_S = cost_T[tokens_S] * own_SK.sum(1)
            self._rows[experts.name].add(hidden_SC, cost_S, is_first_T[tokens_S])
            self._experts.append(experts_S.cpu())

    def finish(self, space: Workspace) -> Any:
        """The listing of its files."""
        tensors, experts, course = dict[str, Tensor](), self._layer.experts, self._course
        for name, rows in self._rows.items():
            if experts and name == experts.name:
                most = 2 * course.expert_rows
                samples = by_expert(rows.joined(), torch.cat(self._experts), experts.count, most)
            else:
                x_RC, cost_R, is_first_R = rows.joined()
                samples = [weighed(x_RC, cost_R, is_first_R)]
            tensors |= row_tensors(name, samples)
        for name, total in self._sums.items():
            tensors |= total.tensors(name, self._widths[name])
        tensors |= {f"{tap}/input_costs": cost_C.cpu() for tap, cost_C in self._input_costs.items()}
        save_tensors(course.stats / gradients_file(self._layer), tensors)
        files = [gradients_file(self._layer)]
        if self._head_rows:
            save_tensors(course.stats / HEAD_FILE, {HEAD_ROWS: torch.cat(self._head_rows)})
            files.append(HEAD_FILE)
        return list_files(course.stats, files, with_times=True)


@torch.enable_grad()
def _from_logits(
    model: StreamedModel, batch: Batch, last: State, text: Padded, seed: int, rows: list[Tensor]
) -> State:
    """A draw from the Fisher information: the gradient of Σ √p n log p, for normal noise n.

    It adds the head's inputs to `rows`.
    """
    head, last = model.model.get_output_embeddings(), tracked(last)
    real_T = text.predictions(model.device)
    words, length = len(head.weight), max(LOGITS_BLOCK // len(head.weight), 1)
    # Each token's noise is the next one's, shifted by a word. That is far less to draw.
    noise = torch.randn(words + len(real_T), generator=torch.Generator().manual_seed(seed))
    noise_TV = noise.to(model.device).unfold(0, words, 1)
    for start in range(0, len(real_T), length):
        own_T = real_T[start : start + length]
        with head.register_forward_pre_hook(partial(_only, own_T, rows)):
            log_TV = model.finish(batch, last).logits[0].float().log_softmax(-1)
        log_TV.backward(log_TV.detach().div(2).exp_().mul_(noise_TV[start : start + len(own_T)]))
    return gradients_in(last)


def _only(tokens_T: Tensor, rows: list[Tensor], _: Any, args: Sequence[Tensor]) -> Tensor:
    x_TH = args[0].flatten(0, 1)[tokens_T]
    rows.append(x_TH.detach().to(CPU, ROW_DTYPE))
    return x_TH[None]
