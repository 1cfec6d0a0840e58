"""Runs a model of any size through its own forward pass, holding one layer at a time."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.modeling.hooks import Modules, StopForward
from ray_smooth.modeling.loading import load_config, quiet
from ray_smooth.modeling.one_layer import build_ends, build_layer
from ray_smooth.plan.configs import attention_kernel, language_config, one_layer
from ray_smooth.plan.names import layer_of, stacks_of
from ray_smooth.plan.site import Layer
from ray_smooth.utils.patching import replaced

State = dict[str, Any]  # the latest output of each stack, for one batch


class StreamedModel:
    """A model whose layers are empty shells until one is loaded.

    A layer that has run gives its saved output in place of running again.
    """

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[Layer],
        base: str,
        dtype: torch.dtype,
        device: torch.device,
        head: bool,
    ) -> None:
        self._order, self._base, self.dtype, self.device = layers, base, dtype, device
        self._config, stacks = load_config(weights.folder, weights.trusted), stacks_of(layers)
        ends = {name: weights.read(name) for name in weights.dtypes if not layer_of(name, stacks)}
        self._ends = build_ends(self._config, ends, dtype, head)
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
        self.model.eval()
        self.modules = Modules(self.model, self._order[0].stack, self._base)
        self.layers = {layer: self.modules.get(layer, "") for layer in self._order}
        # Some models build their RoPE tables by kind of layer, so those come from the full config.
        for module in self.model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "layer_types"):
                _transplant(type(module)(module.config), module, self.device)
        _transplant(self._ends, self.model, self.device)

    @contextmanager
    def loaded(self, layer: Layer, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        config = one_layer(language_config(self._config), layer.index)
        built = build_layer(config, layer, tensors, self.dtype)
        _transplant(built.get_submodule(layer.first), self.layers[layer], self.device)
        del built, tensors
        try:
            yield
        finally:
            self.layers[layer].to("meta")

    def advance(self, layer: Layer, inputs: Mapping[str, Tensor], state: State) -> None:
        """Take one batch through the loaded layer."""

        def keep(_: nn.Module, args: Any, output: Any) -> None:
            state[layer.stack] = output
            raise StopForward

        with self.layers[layer].register_forward_hook(keep), suppress(StopForward):
            self.finish(inputs, state, but=layer)

    def finish(self, inputs: Mapping[str, Tensor], state: State, but: Layer | None = None) -> Any:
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
