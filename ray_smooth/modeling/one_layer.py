"""Builds one layer of a checkpoint, or all but its layers, with the model's own class."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from ray_smooth.errors import GateError, SmoothError
from ray_smooth.modeling.loading import layer_class, model_class, quiet
from ray_smooth.plan.configs import (
    embeds_for_each_layer,
    is_transposed_by_wrapper,
    language_config,
    loads_only_stacked_experts,
    without_layers,
)
from ray_smooth.plan.experts import expert_of
from ray_smooth.plan.names import is_buffer, is_token_table
from ray_smooth.plan.site import Experts, Layer
from ray_smooth.plan.stacked import restack
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.patching import replaced


def build_layer(
    config: Any, layer: Layer, tensors: Mapping[str, Tensor], dtype: torch.dtype
) -> Any:
    """A base model of that one layer, on its tensors' device. It must have exactly these.

    `config` is the result of `one_layer`, and `tensors` are named as in the checkpoint.
    A table with a row for each token is left blank, since that config has hardly any.
    """
    kind, path = layer_class(config), layer.first
    experts = layer.experts
    if (
        experts
        and not experts.stacked
        and (loads_only_stacked_experts(config) or experts.weighs_input)
    ):
        tensors = _with_stacked_experts(tensors, layer.name, experts)
    state = {layer.as_first(name): x for name, x in restack(tensors, torch.stack).items()}
    if layer.experts and layer.experts.transposed and is_transposed_by_wrapper(config):
        for name in map(layer.as_first, layer.experts.stacked):
            if state[name].shape[1] != state[name].shape[2]:  # that class goes by the shapes
                state[name] = state[name].mT
    with _seeded(_device_of(state)):  # for the tensors around the layer
        model, report = _load(
            kind, config, state, dtype, attn_implementation="eager", experts_implementation="eager"
        )

    def in_layer(names: Collection[str]) -> list[str]:
        own = (n.removeprefix(f"{kind.base_model_prefix}.") for n in names if not is_token_table(n))
        return sorted(layer.name + n.removeprefix(path) for n in own if n.startswith(f"{path}."))

    found = {
        "lacks": in_layer(report["missing_keys"]),
        "has other shapes than its config gives for": in_layer(
            [name for name, *_ in report["mismatched_keys"]]
        ),
        "has weights that the class does not use:": [
            name for name in in_layer(report["unexpected_keys"]) if not is_buffer(name)
        ],
    }
    for problem, names in found.items():
        if names:
            raise GateError(
                f"{kind.__name__} cannot build {layer.name}, so no fold in it can be proved. "
                f"The checkpoint {problem} {', '.join(names[:4])}."
            )
    return model.base_model


def _with_stacked_experts(
    tensors: Mapping[str, Tensor], layer: str, experts: Experts
) -> dict[str, Tensor]:
    """For a class that cannot join them itself. An export stores them one by one."""
    numbers = {name: expert_of(name, experts) for name in tensors}

    def stacked(part: str) -> Tensor:
        count = len(set(numbers.values()) - {None})
        return torch.stack(
            [tensors[f"{experts.name}.{n}.{part}_proj.weight"] for n in range(count)]
        )

    joined = {"gate_up": torch.cat([stacked("gate"), stacked("up")], 1), "down": stacked("down")}
    return {name: x for name, x in tensors.items() if numbers[name] is None} | {
        f"{layer}.{experts.module}.{part}_proj": x.mT if experts.weighs_input else x  # Llama 4's
        for part, x in joined.items()
    }


def build_ends(config: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype, head: bool) -> Any:
    """The model without its layers: embeddings, last norm, head and any other towers."""
    model, report = _load(model_class(config, head), without_layers(config), tensors, dtype)
    if embeds_for_each_layer(language_config(config)):
        layers = model.get_decoder().layers  # stand-ins, which gave the embeddings their size
        path = next(name for name, module in model.named_modules() if module is layers)
        missing = [name for name in report["missing_keys"] if not name.startswith(f"{path}.")]
        report = {**report, "missing_keys": missing}
        del layers[:]
    require_whole(report)
    return model


def require_whole(report: Mapping[str, Any]) -> None:
    """Raise if transformers has filled a missing or misshapen tensor with random values."""
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise SmoothError(f"The checkpoint lacks {missing[0]}{more}, which its config needs.")
    for name, stored, expected in sorted(report["mismatched_keys"]):
        raise SmoothError(
            f"{name} has the shape {tuple(stored)}, and the config gives {tuple(expected)}. "
            "Make config.json agree with the tensors. An embedding's rows are its vocab_size."
        )


def _device_of(tensors: Mapping[str, Tensor]) -> torch.device:
    return next((x.device for x in tensors.values()), CPU)


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    gpus = [] if device == CPU else [device]
    with torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"):
        torch.default_generator.manual_seed(0)
        if gpus:
            torch.get_device_module(device).manual_seed(0)
        yield


def _load(
    kind: Any, config: Any, state: Mapping[str, Tensor], dtype: torch.dtype, **options: Any
) -> tuple[Any, Mapping[str, Any]]:
    # It would reserve as much of a GPU again, for tensors that are there already.
    with (
        quiet(),
        replaced(transformers.modeling_utils, "caching_allocator_warmup", lambda *_: None),
    ):
        return kind.from_pretrained(
            None,
            config=config,
            state_dict=dict(state),
            device_map=None if (device := _device_of(state)) == CPU else device,
            dtype=dtype,
            ignore_mismatched_sizes=True,  # the caller reports them
            use_kernels=False,  # or it may fetch code from the hub
            output_loading_info=True,
            **options,
        )
