"""The backward walk's two visits to a layer: one saves its inputs, and the other uses them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import SmoothError
from ray_smooth.gradients.sums import ROW_DTYPE, CostedRows, Covariance, by_expert, weighed
from ray_smooth.gradients.text import Padded
from ray_smooth.modeling.hooks import Find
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
        self._rows: defaultdict[str, CostedRows] = defaultdict(CostedRows)
        self._sums: defaultdict[str, Covariance] = defaultdict(Covariance)
        self._widths: dict[str, dict[str, int]] = {}
        self._experts: list[Tensor] = []
        self._head_rows: list[Tensor] = []

    def advance(self, space: Workspace, lane: str, state: State | None) -> State:
        layer, text = self._loaded(space), self._course.lanes[lane]
        batch, seen = text.inputs(space.device), _Seen()
        if self._layer == self._source.layers[-1]:
            last = moved(super().advance(space, lane, state), space.device)
            seed = self._course.seed + int(lane)
            state = _from_logits(layer.model, batch, last, text, seed, self._head_rows)
        if (saved := kept(path := self._course.file(self._layer, lane))) is None:
            raise SmoothError(f"{path} is missing or damaged. Delete its folder, and run again.")
        states, gradients = States([batch], [saved["state"]]), States([batch], [state or {}])
        ((_, earlier),) = layer.backward(states, gradients, Form(hooks=partial(self._watch, seen)))
        self._add(seen, moved(saved["routed"], space.device), *text.kinds(space.device))
        return moved(earlier, CPU)

    @contextmanager
    def _watch(self, seen: "_Seen", find: Find, layer: Layer) -> Iterator[None]:
        addresses = [p.address for some in self._readers.values() for p in some]
        with ExitStack() as hooks:
            for address in [*addresses, *([layer.experts.module] if layer.experts else [])]:
                hook = partial(seen.on_output, address)
                hooks.enter_context(find(layer, address).register_forward_hook(hook))
            yield

    def _add(
        self, seen: "_Seen", routed: Mapping[str, Tensor], is_first_T: Tensor, is_later_T: Tensor
    ) -> None:
        real_T, costs, inputs = is_first_T | is_later_T, {}, {}
        for tap, readers in self._readers.items():
            found = [seen.gradient(p.address, len(real_T)) for p in readers]
            g_TO = torch.cat(found, 1)
            costs[tap], inputs[tap] = g_TO.square().sum(1), seen.arguments[readers[0].address][0]
            self._sums[tap].add(g_TO, costs[tap], is_later_T, inputs[tap].shape[-1])
            self._widths[tap] = {p.tensor: g.shape[1] for p, g in zip(readers, found, strict=True)}
        if (experts := self._layer.experts) and self._experts_tap:
            # The gradients at their gates and ups lie inside their module, and follow their downs'.
            costs[self._experts_tap] = self._add_experts(seen, routed, is_first_T, is_later_T)
            inputs.setdefault(self._experts_tap, seen.arguments[experts.module][0])
        for tap, x in inputs.items():
            x_TC = x.reshape(len(real_T), -1)
            self._rows[tap].add(x_TC[real_T], costs[tap][real_T], is_first_T[real_T])

    def _add_experts(
        self, seen: "_Seen", routed: Mapping[str, Tensor], is_first_T: Tensor, is_later_T: Tensor
    ) -> Tensor:
        """Each expert's down has the gradient of their sum, times its router's weight.

        Returns each token's cost in all of them.
        """
        experts, real_T = self._layer.experts, is_first_T | is_later_T
        assert experts
        x_TH, chosen_TK, weights_TK = seen.arguments[experts.module]
        g_TH, squares_TK = seen.gradient(experts.module, len(real_T)), weights_TK.float().square()
        downs_TH = g_TH * squares_TK.sum(1, keepdim=True).sqrt()
        cost_T = downs_TH.square().sum(1)
        self._sums[experts.name].add(downs_TH, cost_T, is_later_T, x_TH.shape[-1])
        self._widths[experts.name] = {experts.name: g_TH.shape[1]}
        if routed:
            real_S = real_T[routed["tokens"]] & (routed["experts"] >= 0)
            hidden_SC, experts_S, tokens_S = (routed[key][real_S] for key in routed)
            own_SK = squares_TK[tokens_S] * (chosen_TK[tokens_S] == experts_S[:, None])
            cost_S = g_TH.square().sum(1)[tokens_S] * own_SK.sum(1)
            self._rows[experts.name].add(hidden_SC, cost_S, is_first_T[tokens_S])
            self._experts.append(experts_S.cpu())
        return cost_T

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
        save_tensors(course.stats / gradients_file(self._layer), tensors)
        files = [gradients_file(self._layer)]
        if self._head_rows:
            save_tensors(course.stats / HEAD_FILE, {HEAD_ROWS: torch.cat(self._head_rows)})
            files.append(HEAD_FILE)
        return list_files(course.stats, files, with_times=True)


class _Seen:
    """The arguments of some modules in one pass, and the gradients at their outputs."""

    def __init__(self) -> None:
        self.arguments: dict[str, list[Tensor]] = {}
        self._probes: dict[str, Tensor] = {}

    def on_output(self, address: str, _: Any, args: Sequence[Tensor], output: Tensor) -> Tensor:
        """Adds a zero that takes the gradient. The first layer's inputs would take none."""
        self.arguments[address] = [x.detach() for x in args]
        self._probes[address] = torch.zeros_like(output, requires_grad=True)
        return output + self._probes[address]

    def gradient(self, address: str, tokens: int) -> Tensor:
        probe = self._probes[address]
        found = probe.detach() if probe.grad is None else probe.grad
        return found.reshape(tokens, -1).float().nan_to_num(0, 0, 0)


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
