"""Runs a model of any size through its own forward pass, holding one layer at a time."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ray_smooth.checkpoint.holding import Holder
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.modeling.experts import run_experts
from ray_smooth.modeling.hooks import Find, Modules, StopForward, usual_experts
from ray_smooth.modeling.loading import load_config, quiet
from ray_smooth.modeling.one_layer import build_ends, build_layer
from ray_smooth.modeling.sight import PICTURES, with_pixels, without_pictures
from ray_smooth.modeling.widening import narrow_norms
from ray_smooth.plan.configs import SHARED_KV, attention_kernel, language_config, one_layer
from ray_smooth.plan.experts import is_routing, renumbered
from ray_smooth.plan.names import is_token_table
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.expert_groups import ExpertGroups, Look
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.states import Batch, State
from ray_smooth.streaming.tensors import LayerTensors
from ray_smooth.utils.patching import replaced
from ray_smooth.utils.process import return_freed_memory
from ray_smooth.utils.pulse import step_done

Values = Callable[[str, Tensor], Tensor]  # from a tensor's name and stored values to those that run
Hooks = Callable[[Find, Layer], AbstractContextManager[object]]


@dataclass(frozen=True)
class Form:
    """How a layer runs: what becomes of its tensors, and what is hooked into it meanwhile.

    `hooks` may change what it computes. `watch` and `look` only observe, and see each token once.
    """

    values: Values = lambda _, stored: stored
    hooks: Hooks = lambda *_: nullcontext()
    watch: Hooks = lambda *_: nullcontext()
    look: Look | None = None


AS_STORED = Form()


class StreamedModel:
    """A model whose layers are empty shells until one is loaded.

    A layer that has run gives its saved output in place of running again. `ends` has the tensors
    outside the layers, if they have been read already.
    """

    def __init__(
        self,
        source: LayeredModel,
        dtype: torch.dtype,
        device: torch.device,
        ends: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.source, self.dtype, self.device = source, dtype, device
        self._config = load_config(source.ends.folder, source.ends.trusted)
        tensors = source.read_ends(device) if ends is None else ends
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

    def read(self, layer: Layer) -> LayerTensors:
        """A layer's tensors, for `loaded`."""
        return_freed_memory()
        weights = self.source.weights[layer.name]
        held = Holder(self.device).hold([weights.shards])
        return LayerTensors.to_run(weights.on(self.device, held), layer)

    @contextmanager
    def loaded(
        self, layer: Layer, tensors: LayerTensors, form: Form
    ) -> Iterator[ExpertGroups | None]:
        """Fill a layer's shell with what `form` makes of each tensor."""
        with ExitStack() as stack:
            stack.enter_context(form.hooks(self.modules.get, layer))  # groups of experts wrap these
            stack.callback(self.layers[layer].to, "meta")
            values = {name: form.values(name, x) for name, x in tensors.kept.items()}
            groups = None
            if tensors.groups:
                groups = self._in_groups(layer, tensors, values, form.values)
            else:
                _transplant(self._build(layer, values), self.layers[layer], self.device)
            del values
            if layer.experts:
                self._load_token_table(layer, layer.experts.router, tensors.weights)
                module = self.modules.get(layer, layer.experts.module)
                if groups:
                    stack.enter_context(replaced(module, "forward", groups.forward))
                elif form.look:
                    seen = partial(run_experts, module, form.look)
                    stack.enter_context(replaced(module, "forward", seen))
            yield groups

    def _load_token_table(self, layer: Layer, router: str, weights: Weights) -> None:
        """Some routers look each token's experts up in a table of whole numbers."""
        for name in filter(is_token_table, weights.shapes):
            table = weights.read_table(name)
            setattr(self.modules.get(layer, router), name.rpartition(".")[2], table)

    def _in_groups(
        self, layer: Layer, tensors: LayerTensors, shared: Mapping[str, Tensor], form: Values
    ) -> ExpertGroups:
        experts, shell = layer.experts, self.layers[layer]
        assert experts
        shared = {name: _at_least(x, self.dtype) for name, x in shared.items()}

        def build(kept: range, values: Callable[[str], Tensor]) -> nn.Module:
            own = {name: values(name) for name in tensors.groups[kept]}
            return self._build(layer, renumbered({**shared, **own}, experts, kept), len(kept))

        def blank(name: str) -> Tensor:
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            return zero.expand(tensors.weights.shapes[name])

        first = build(next(iter(tensors.groups)), blank)
        # That layer routes to its own experts alone, so it gets back the whole router.
        whole = {x.shape: x for name, x in shared.items() if is_routing(name, experts)}
        shapes = {name: x.shape for name, x in shell.state_dict().items()}
        for name, cut in first.state_dict(keep_vars=True).items():
            if cut.shape != shapes[name] and not name.startswith(f"{experts.module}."):
                cut.data = whole[shapes[name]].to(cut.dtype)
        _transplant(first, shell, self.device)
        module = shell.get_submodule(experts.module)

        def load(kept: range) -> None:
            built = build(kept, lambda name: form(name, tensors[name]))
            _transplant(built.get_submodule(experts.module), module, self.device)

        return ExpertGroups(module, tensors.groups, load)

    def _build(
        self, layer: Layer, tensors: Mapping[str, Tensor], experts: int | None = None
    ) -> nn.Module:
        config = one_layer(language_config(self._config), layer.index, experts)
        return build_layer(config, layer, tensors, self.dtype).get_submodule(layer.first)

    def advance(self, layer: Layer, inputs: Batch, state: State) -> State:
        """Take one batch through the loaded layer, and return its next state."""
        if PICTURES in inputs and PICTURES not in state:
            state = state | {PICTURES: self._through_tower(inputs)}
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
        step_done()
        return after

    def finish(self, inputs: Batch, state: State, but: Layer | None = None) -> Any:
        """The model's output, once every layer has run."""
        with ExitStack() as stubs:
            for layer, module in self.layers.items():
                if layer != but:
                    stub = lambda *_, stack=layer.stack, **__: state[stack]  # noqa: E731
                    stubs.enter_context(replaced(module, "forward", stub))
            if PICTURES in state:
                stubs.enter_context(self._before_language(lambda own: own | state[PICTURES]))
            return self.model(**without_pictures(inputs), use_cache=False)

    @torch.no_grad()
    def _through_tower(self, inputs: Batch) -> dict[str, Any]:
        """What the language model gets for a batch with pictures. The tower then runs only once."""
        found: dict[str, Any] = {}

        def keep(arguments: dict[str, Any]) -> dict[str, Any]:
            for name, value in arguments.items():
                if any(isinstance(x, Tensor) for x in tree_leaves(value)):
                    found[name] = value
            raise StopForward

        ends = self.source.ends
        folder = self.source.processor or ends.folder
        with self._before_language(keep), suppress(StopForward):
            self.model(**with_pixels(inputs, folder, ends.trusted, self.dtype), use_cache=False)
        return found

    def _before_language(
        self, change: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> AbstractContextManager[object]:
        language = self.modules.owner(self.source.layers[0])
        hook = lambda _, args, kwargs: (args, change(kwargs))  # noqa: E731
        return language.register_forward_pre_hook(hook, with_kwargs=True)


def _at_least(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Widened once, so that each group's layer need not make its own copy."""
    return x.to(dtype) if x.itemsize < dtype.itemsize else x


def _transplant(built: nn.Module, shell: nn.Module, device: torch.device) -> None:
    built.requires_grad_(False).to(device)
    for name, tensor in chain(
        built.named_parameters(remove_duplicate=False), built.named_buffers(remove_duplicate=False)
    ):
        owner, _, attribute = name.rpartition(".")
        setattr(shell.get_submodule(owner), attribute, tensor)
