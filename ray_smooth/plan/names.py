"""Takes the names of tensors and modules apart."""

import re
from collections.abc import Collection, Iterable

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Projection

# Checkpoints, transformers and vLLM each nest a wrapped language model in their own way.
_WRAPPED = (
    "model.language_model.",
    "language_model.model.",
    "language_model.",
    "model.text_model.",
    "text_model.",
)
_WRAPPERS = {part for prefix in _WRAPPED for part in prefix.split(".")[:-1]}


def unwrapped(name: str) -> str:
    first, dot, rest = name.partition(".")
    return unwrapped(rest) if dot and first in _WRAPPERS else name


def numbered(name: str) -> list[str]:
    """The members of lists that lie above a name, such as its layer and its expert."""
    return [name[: number.end()] for number in re.finditer(r"\.\d+(?=\.)", name)]


def stacks_of(layers: Iterable[Layer]) -> set[str]:
    return {layer.name.rpartition(".")[0] for layer in layers}


def layer_of(name: str, stacks: Collection[str]) -> str | None:
    """The layer that holds a name, even one that the config does not count."""
    return next((above for above in numbered(name) if above.rpartition(".")[0] in stacks), None)


def module_names(tensors: Iterable[str]) -> frozenset[str]:
    return frozenset(name.rpartition(".")[0] or name for name in tensors)


def find_prefix(names: Collection[str], path: str, base: str) -> str:
    """What stands before the stack at `path` in these tensor or module names."""
    for prefix in (*_WRAPPED, f"{base}.", "model.", ""):
        first = f"{prefix}{path}.0."
        if any(name.startswith(first) for name in names):
            return prefix
    raise SmoothError(
        f"The model has no layers under {base}.{path}, where its architecture puts them. "
        f"Its names look like {', '.join(sorted(names)[:3])}."
    )


def may_be_infinite(tensor: str) -> bool:
    """Whether a tensor is the attention mask's fill value, which older checkpoints store."""
    return tensor.endswith(".masked_bias")


def in_any_layer(name: str, layer: Layer) -> str:
    """A name with stars in place of the numbers of its layer and its expert."""
    if not layer.stack:  # the head or the embedding
        return name
    starred = f"{layer.name.rpartition('.')[0]}.*{name.removeprefix(layer.name)}"
    return re.sub(r"\.experts\.\d+", ".experts.*", starred)


def block_of(projection: Projection) -> str:
    """The attention, MLP or routed experts that hold a projection, or else its own name."""
    layer, parent = projection.layer, projection.module.rpartition(".")[0]
    holds_experts = layer.experts and f"{layer.experts.name}.".startswith(f"{parent}.")
    alone = (
        projection.is_end or projection.expert is not None or parent == layer.name or holds_experts
    )
    return projection.unit if alone else parent


def root_of(name: str) -> str:
    """The top module that holds a name, such as a tower, under whatever wraps it."""
    return unwrapped(name).partition(".")[0]


def expert_number(name: str) -> int | None:
    """Which expert a tensor or a module belongs to, if its name says so."""
    found = re.search(r"(?:^|\.)experts\.(?:expert_)?(\d+)(?:\.|$)", name)
    return int(found[1]) if found else None


def is_router(module: str) -> bool:
    """Whether a linear layer's name says that it chooses or weighs experts."""
    return bool(re.search(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)", module))


def is_shared_expert(module: str) -> bool:
    return bool(re.search(r"\.shared_experts?\.", module))


def has_row_for_each_expert(tensor: str) -> bool:
    """Whether a name is that of stacked experts or of their router."""
    routed = re.search(r"(experts|moe|_linear)\.|e_score|expert_(bias|scale)|router_bias", tensor)
    return (bool(routed) or is_router(tensor)) and "shared" not in tensor


def is_token_table(tensor: str) -> bool:
    """Whether a tensor is a router's table of each token's experts, as in DeepSeek V4."""
    return tensor.endswith(".tid2eid")


def is_buffer(tensor: str) -> bool:
    """Whether a tensor is a mask or a table that older checkpoints store, and no class loads."""
    return tensor.endswith((".masked_bias", ".attn.bias", ".attention.bias", ".inv_freq"))
