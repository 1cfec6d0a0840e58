"""Runs a model of any size through its own forward pass, holding one layer at a time."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from ray_smooth.modeling.hooks import Find, Modules, StopForward, usual_experts
from ray_smooth.modeling.loading import load_config, quiet
from ray_smooth.modeling.one_layer import build_ends, build_layer
from ray_smooth.modeling.widening import narrow_norms
from ray_smooth.plan.configs import SHARED_KV, attention_kernel, language_config, one_layer
from ray_smooth.plan.experts import expert_of, in_groups, is_held_whole, is_routing, renumbered
from ray_smooth.plan.names import is_token_table
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.expert_groups import LayerOnDisk, run_in_groups
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.states import Batch, State
from ray_smooth.utils.patching import replaced
from ray_smooth.utils.process import return_freed_memory

Values = Callable[[str, Tensor], Tensor]  # from a tensor's name and stored values to those that run


@dataclass(frozen=True)
class Form:
    """How a layer runs: what becomes of its tensors, and what is hooked into it meanwhile."""

    values: Values = lambda _, stored: stored
    hooks: Callable[[Find, Layer], AbstractContextManager[object]] = lambda *_: nullcontext()


AS_STORED = Form()


class StreamedModel:
    """A model whose layers are empty shells until one is loaded.

    A layer that has run gives its saved output in place of running again. If it `groups_experts`,
    very many experts stay on the disk until they run.
    """

    def __init__(
        self,
        source: LayeredModel,
        dtype: torch.dtype,
        device: torch.device,
        groups_experts: bool = True,
    ) -> None:
        self.source, self.dtype, self.device = source, dtype, device
        self._groups_experts, ends = groups_experts, source.ends
        self._config = load_config(ends.folder, ends.trusted)
        tensors = {name: ends.read(name) for name in ends.dtypes}
        self._ends = build_ends(self._config, tensors, dtype, source.head)
        self._build_shell()

    def twin(self) -> Self:
        """Another shell of the same model, which shares the tensors outside the layers."""
        twin = copy.copy(self)
        twin._build_shell()
        return twin

    def _build_shell(self) -> None:
        config, kind = self._config, type(self._ends)
        with quiet(), torch.device("meta"):
            kernel = attention_kernel(config)
            self.model = kind._from_config(config, dtype=self.dtype, attn_implementation=kernel)
        narrow_norms(self.model.eval())
        self.modules = Modules(self.model, self.source.layers[0].stack, self.source.base)
        self.layers = {layer: self.modules.get(layer, "") for layer in self.source.layers}
        self._patches = ExitStack()  # they last as long as the shell
        for layer in self.source.layers:
            self._patches.enter_context(usual_experts(self.modules.get, layer))
        _transplant(self._ends, self.model, self.device)
        # Some models build their RoPE tables by kind of layer, so those come from the full config.
        inside = {module for layer in self.layers.values() for module in layer.modules()}
        for module in self.model.modules():
            unfilled = hasattr(module, "layer_types") or any(
                x.is_meta for x in module.buffers(False)
            )
            if (
                type(module).__name__.endswith("RotaryEmbedding")
                and unfilled
                and module not in inside
            ):
                _transplant(type(module)(module.config), module, self.device)

    def read(self, layer: Layer) -> Mapping[str, Tensor]:
        """A layer's tensors, for `loaded`."""
        return_freed_memory()
        weights = self.source.weights[layer.name]
        routed = (
            name for name in weights.layer(layer.name) if expert_of(name, layer.experts) is not None
        )
        elements = sum(math.prod(weights.shapes[name]) for name in routed)
        if is_held_whole(elements) or not self._groups_experts:
            return weights.read_layer(layer.name)
        return LayerOnDisk(weights, layer)

    @contextmanager
    def loaded(self, layer: Layer, tensors: Mapping[str, Tensor], form: Form) -> Iterator[None]:
        """Fill a layer's shell with what `form` makes of each tensor."""
        with ExitStack() as stack:
            stack.enter_context(form.hooks(self.modules.get, layer))  # groups of experts wrap these
            stack.callback(self.layers[layer].to, "meta")
            if isinstance(tensors, LayerOnDisk):
                stack.enter_context(self._loaded_in_groups(layer, tensors, form.values))
            else:
                values = {name: form.values(name, x) for name, x in tensors.items()}
                _transplant(self._build(layer, values), self.layers[layer], self.device)
                del values
            if layer.experts:
                self._load_token_table(layer, layer.experts.router)
            yield

    def _load_token_table(self, layer: Layer, router: str) -> None:
        """Some routers look each token's experts up in a table of whole numbers."""
        weights = self.source.weights[layer.name]
        for name in filter(is_token_table, weights.shapes):
            table = weights.read_table(name).to(self.device)
            setattr(self.modules.get(layer, router), name.rpartition(".")[2], table)

    def _loaded_in_groups(
        self, layer: Layer, tensors: LayerOnDisk, form: Values
    ) -> AbstractContextManager[object]:
        experts, shell = layer.experts, self.layers[layer]
        assert experts
        shared = {name: form(name, x) for name, x in tensors.shared.items()}
        stored = self.source.weights[layer.name].shapes
        groups = {kept: names for names, kept in in_groups([*tensors], experts, stored)}

        def build(kept: range) -> nn.Module:
            own = {name: form(name, tensors[name]) for name in groups[kept] if name not in shared}
            return self._build(layer, renumbered(shared | own, experts, kept), len(kept))

        first = build(next(iter(groups)))
        # That layer routes to its own experts alone, so it gets back the whole router.
        whole = {x.shape: x for name, x in shared.items() if is_routing(name, experts)}
        shapes = {name: x.shape for name, x in shell.state_dict().items()}
        for name, cut in first.state_dict(keep_vars=True).items():
            if cut.shape != shapes[name] and not name.startswith(f"{experts.module}."):
                cut.data = whole[shapes[name]].to(cut.dtype)
        _transplant(first, shell, self.device)
        module = shell.get_submodule(experts.module)

        def load(kept: range) -> None:
            _transplant(build(kept).get_submodule(experts.module), module, self.device)

        return replaced(
            module, "forward", partial(run_in_groups, module, module.forward, groups, load)
        )

    def _build(
        self, layer: Layer, tensors: Mapping[str, Tensor], experts: int | None = None
    ) -> nn.Module:
        config = one_layer(language_config(self._config), layer.index, experts)
        return build_layer(config, layer, tensors, self.dtype).get_submodule(layer.first)

    def advance(self, layer: Layer, inputs: Batch, state: State) -> State:
        """Take one batch through the loaded layer, and return its next state."""
        after = dict(state)

        def keep(_: nn.Module, args: Any, output: Any) -> None:
            after[layer.stack] = output
            raise StopForward

        def share(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if SHARED_KV in kwargs:  # what earlier layers left for this one, and it may add to
                kwargs[SHARED_KV] = after[SHARED_KV] = dict(state.get(SHARED_KV, {}))

        with (
            self.layers[layer].register_forward_pre_hook(share, with_kwargs=True),
            self.layers[layer].register_forward_hook(keep),
            suppress(StopForward),
        ):
            self.finish(inputs, state, but=layer)
        return after

    def finish(self, inputs: Batch, state: State, but: Layer | None = None) -> Any:
        """The model's output, once every layer has run."""
        with ExitStack() as stubs:
            for layer, module in self.layers.items():
                if layer != but:
                    stub = lambda *_, stack=layer.stack, **__: state[stack]  # noqa: E731
                    stubs.enter_context(replaced(module, "forward", stub))
            return self.model(**inputs, use_cache=False)


def _transplant(built: nn.Module, shell: nn.Module, device: torch.device) -> None:
    built.requires_grad_(False).to(device)
    for name, tensor in chain(
        built.named_parameters(remove_duplicate=False), built.named_buffers(remove_duplicate=False)
    ):
        owner, _, attribute = name.rpartition(".")
        setattr(shell.get_submodule(owner), attribute, tensor)
