"""Runs a model of any size through its own forward pass, holding one layer at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ray_smooth.checkpoint.weights import Weights
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import Modules, StopForward
from ray_smooth.modeling.loading import load_config, model_class, quiet
from ray_smooth.modeling.one_layer import build_layer
from ray_smooth.plan.configs import attention_kernel, language_config, one_layer, without_layers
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
        auto: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device
        self._config = config = load_config(weights.folder, weights.trusted)
        kind, kernel = model_class(config, auto), attention_kernel(config)
        with quiet(), torch.device("meta"):
            self._model = kind._from_config(config, dtype=dtype, attn_implementation=kernel).eval()
        self.modules = Modules(self._model, layers[0].stack, base)
        self._layers = {layer: self.modules.get(layer, "") for layer in layers}
        # Some models build their RoPE tables by kind of layer, so those come from the full config.
        for module in self._model.modules():
            if type(module).__name__.endswith("RotaryEmbedding") and hasattr(module, "layer_types"):
                _transplant(type(module)(module.config), module, device)
        _transplant(self._ends(kind, layers), self._model, device)

    def _ends(self, kind: Any, layers: Sequence[Layer]) -> nn.Module:
        """The model without its layers."""
        bare = without_layers(self._config)
        stacks = stacks_of(layers)
        state = {
            name: self._weights.read(name)
            for name in self._weights.dtypes
            if not layer_of(name, stacks)
        }
        with quiet():
            model, report = kind.from_pretrained(
                None, config=bare, state_dict=state, dtype=self._dtype, output_loading_info=True
            )
        require_whole(report)
        return model

    @contextmanager
    def loaded(self, layer: Layer, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        config = one_layer(language_config(self._config), layer.index)
        built = build_layer(config, layer, tensors, (), self._dtype)
        _transplant(built.get_submodule(layer.first), self._layers[layer], self._device)
        del built, tensors
        try:
            yield
        finally:
            self._layers[layer].to("meta")

    def advance(self, layer: Layer, inputs: Mapping[str, Tensor], state: State) -> None:
        """Take one batch through the loaded layer."""

        def keep(_: nn.Module, args: Any, output: Any) -> None:
            state[layer.stack] = output
            raise StopForward

        with self._layers[layer].register_forward_hook(keep), suppress(StopForward):
            self.finish(inputs, state, but=layer)

    def finish(self, inputs: Mapping[str, Tensor], state: State, but: Layer | None = None) -> Any:
        """The model's output, once every layer has run."""
        with ExitStack() as stubs:
            for layer, module in self._layers.items():
                if layer != but:
                    stub = lambda *_, stack=layer.stack, **__: state[stack]  # noqa: E731
                    stubs.enter_context(replaced(module, "forward", stub))
            return self._model(**inputs, use_cache=False)


def require_whole(report: Mapping[str, Any]) -> None:
    """Raise if a loading report lists missing tensors, which transformers fills at random."""
    if missing := sorted(report["missing_keys"]):
        raise SmoothError(f"The checkpoint lacks {len(missing)} tensors, such as {missing[0]}.")


def _transplant(built: nn.Module, shell: nn.Module, device: torch.device) -> None:
    built.requires_grad_(False).to(device)
    for name, tensor in chain(
        built.named_parameters(remove_duplicate=False), built.named_buffers(remove_duplicate=False)
    ):
        owner, _, attribute = name.rpartition(".")
        setattr(shell.get_submodule(owner), attribute, tensor)
