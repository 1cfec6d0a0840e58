"""What the families' configs mean: which fields count layers and experts, and how to cut them."""

import copy
from collections.abc import Collection, Iterable
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Site

_VOCABULARY = _NARROW = 8
_PROBED_KEYS = 16  # that an indexer keeps in the gate, whose input is shorter than a real top-k
# The arguments in which a layer gets an earlier one's keys and values, or its indexer's choice.
SHARED_KV, SHARED_CHOICE = "shared_kv_states", "prev_topk_indices"
KEPT_KEYS = "index_topk"  # the field, of a config or an indexer, that says how many keys it keeps
ALIASES = {"kimi_k2": "deepseek_v3"}  # model types that transformers knows by another name
# The file of its own code that each of these still ships, though transformers has adopted it.
_ADOPTED = {
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2"), "modeling_deepseek"),
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe"), "hunyuan"),
    **{
        name: f"modeling_{name}"
        for name in ("falcon", "kimi_k25", "minimax_m2", "nemotron_h", "phi3")
    },
}
_EXTRA_OUTPUTS = ("output_router_logits", "output_attentions", "output_hidden_states")
_DEPTHS = ("num_hidden_layers", "encoder_layers", "decoder_layers")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_ACTIVE_COUNTS = (
    "num_experts_per_tok",
    "num_experts_per_token",
    "moe_topk",
    "top_k_experts",
    "moe_k",
)
_ROUTING_COUNTS = (*_ACTIVE_COUNTS, "n_group", "topk_group", "num_expert_group")


def language_config(config: Any) -> Any:
    """The part of a transformers config that describes the language model."""
    return getattr(config, "text_config", None) or config


def most_tokens(config: Any) -> int:
    """The longest sequence that a language model takes."""
    return getattr(config, "max_position_embeddings", None) or 2**31


def picture_token(config: Any) -> int | None:
    """The id that stands for a piece of a picture, if the model takes pictures."""
    return (
        getattr(config, "image_token_id", None) if language_config(config) is not config else None
    )


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def expert_count(config: Any) -> int | None:
    """The routed experts in each layer that has any."""
    return _first_count(config, _EXPERT_COUNTS, least=2)


def active_experts(config: Any) -> int:
    return _first_count(config, _ACTIVE_COUNTS, least=1) or 1


def _first_count(config: Any, fields: Iterable[str], least: int) -> int | None:
    counts = (getattr(config, name, None) for name in fields)
    return next((count for count in counts if isinstance(count, int) and count >= least), None)


def layer_type(config: Any, field: str, index: int, known: Collection[str]) -> str:
    """A layer's entry in a list of the config. Raises unless it is one of the `known`."""
    kind: str = getattr(config, field)[index]
    if kind not in known:
        raise SmoothError(
            f"The config's {field} gives layer {index} the unknown type {kind!r}. "
            f"Known for {config.model_type}: {', '.join(known)}."
        )
    return kind


def has_latent(config: Any) -> bool:
    """Whether a language model has latent attention. Other configs carry such fields unused."""
    return hasattr(type(config), "kv_lora_rank")


def has_delta_nets(config: Any) -> bool:
    return hasattr(type(config), "linear_num_value_heads")


def has_mamba(config: Any) -> bool:
    return hasattr(type(config), "mamba_num_heads")


def has_hyper_connections(config: Any) -> bool:
    """Whether a model mixes several residual streams, as DeepSeek V4 does."""
    return any(getattr(config, name, None) for name in ("hc_mult", "hc_count"))


def is_transposed_by_wrapper(config: Any) -> bool:
    """Whether only the class around this language model can load its experts transposed."""
    return bool(config.model_type == "qwen3_vl_moe_text")


def loads_only_stacked_experts(config: Any) -> bool:
    """Whether transformers cannot join this language model's experts from tensors of their own."""
    return config.model_type in ("gemma4_text", "granitemoe", "mistral4", "qwen3_vl_moe_text")


def layer_configs(config: Any) -> list[Any]:
    """The config of each layer if they differ, as in Gemma 4. Otherwise only the model's own."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def borrows_kv(config: Any, index: int) -> bool:
    """Whether a layer reads an earlier one's keys and values, as in the small Gemma 4 models."""
    return bool(index >= config.num_hidden_layers - config.num_kv_shared_layers)


def borrowed_kv_shape(config: Any, tokens: int) -> tuple[int, ...] | None:
    """The shape of the keys that a model of one layer takes under SHARED_KV, if it takes any."""
    borrows = getattr(config, "num_kv_shared_layers", 0)
    return (1, config.num_key_value_heads, tokens, config.head_dim) if borrows else None


def embeds_for_each_layer(config: Any) -> bool:
    """Whether a language model's embeddings have a part for each layer, as in Gemma 4."""
    return bool(getattr(config, "hidden_size_per_layer_input", 0))


def unswitched_length(config: Any, length: int) -> int:
    """vLLM makes room for one more token, which must not switch LongRoPE to its long factors."""
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings")
    return length - 1 if rope.get("rope_type") == "longrope" and length == original else length


def attention_kernel(config: Any) -> str | None:
    """The attention kernel to ask transformers for, or None for its default.

    The default ignores the cap that Gemma 2 puts on attention logits.
    """
    return "eager" if getattr(language_config(config), "attn_logit_softcapping", None) else None


def make_hookable(config: Any) -> None:
    """Switch off the options that would get past our hooks, or that need every layer's outputs."""
    for part in (config, language_config(config)):
        # With slow_but_exact, BLOOM uses its weights without calling their modules.
        for name in ("slow_but_exact", *_EXTRA_OUTPUTS):
            if getattr(part, name, False):
                setattr(part, name, False)
        part.return_dict = True


def some_layers(config: Any, indices: range) -> Any:
    """A copy of a language model's config that has only these layers, one at most."""
    configs = layer_configs(config)
    small = copy.deepcopy(configs[indices.start % len(configs)])
    for name, value in vars(config).items():
        if name in ("mlp_only_layers", "moe_layers", "attn_layer_indices") and value is not None:
            setattr(small, name, [0 for index in indices if index in value])
        elif name in ("decoder_sparse_step", "moe_layer_interval"):
            setattr(small, name, 2 if (indices.start + 1) % value else 1)
        elif name in ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"):
            setattr(small, name, int(indices.start < value))
        elif name == "moe_layer_end_index":
            setattr(small, name, 0 if indices.start <= value else -1)
        elif name in ("attn_layer_period", "expert_layer_period"):
            offset = name.replace("period", "offset")
            setattr(small, name, 2)
            setattr(small, offset, int(indices.start % value != getattr(config, offset)))
        elif name == "block_types":  # a pattern that repeats
            setattr(small, name, [value[indices.start % len(value)]])
        elif name == "num_kv_shared_layers":
            small.num_kv_shared_layers = sum(borrows_kv(config, index) for index in indices)
            if small.num_kv_shared_layers and config.use_double_wide_mlp:
                small.intermediate_size *= 2  # the class widens no model's first layer
        elif _by_layer(name, value, config) and indices.stop <= len(value):
            setattr(small, name, value[indices.start : indices.stop])
    for name in _DEPTHS:
        if hasattr(small, name):
            setattr(small, name, len(indices))
    return small


def _by_layer(name: str, value: Any, config: Any) -> bool:
    listed = isinstance(value, list) and not name.endswith(("_token_id", "architectures"))
    return listed and len(value) == config.num_hidden_layers


def one_layer(config: Any, index: int, experts: int | None = None) -> Any:
    """The config of a model that has only this layer, a tiny vocabulary and this many experts."""
    small = some_layers(config, range(index, index + 1))
    for name, value in vars(config).items():
        if name.endswith("_token_id") and value is not None:
            setattr(small, name, 0)
    small.vocab_size = _VOCABULARY
    if hasattr(small, "vocab_size_per_layer_input"):
        small.vocab_size_per_layer_input = _VOCABULARY
    if getattr(small, KEPT_KEYS, None):
        small.index_topk = min(small.index_topk, _PROBED_KEYS)
    if experts is not None:
        changes = dict.fromkeys(_EXPERT_COUNTS, experts) | dict.fromkeys(_ROUTING_COUNTS, 1)
        for name, value in changes.items():
            if hasattr(small, name):
                setattr(small, name, value)
    return small


def without_layers(config: Any) -> Any:
    """A copy of a whole model's config in which the language model has no layers.

    Where its embeddings have a part for each layer, the layers stay, and are made very narrow.
    """
    language = language_config(config)
    if embeds_for_each_layer(language):
        bare = copy.deepcopy(layer_configs(language)[0])
        bare.head_dim = bare.intermediate_size = _NARROW
        bare.enable_moe_block = False
    else:
        bare = some_layers(language, range(0))
    if language is config:
        return bare
    wrapper = copy.deepcopy(config)
    wrapper.text_config = bare
    return wrapper


def own_classes(model_type: object, auto_map: object) -> dict[str, str]:
    """The model classes that a config takes from the checkpoint's own code, by Auto class.

    Code that transformers has since adopted does not count.
    """
    named = auto_map.items() if isinstance(auto_map, dict) else ()
    classes = {auto: str(name) for auto, name in named if auto.startswith("AutoModel")}
    files = {name.rpartition("--")[2].partition(".")[0] for name in classes.values()}
    adopted = files == {_ADOPTED.get(str(model_type))}
    return {} if adopted else classes


def stack_depth(config: Any) -> str:
    """The field that counts the layers of a model that has no encoder."""
    return "decoder_layers" if hasattr(config, "decoder_layers") else "num_hidden_layers"


def spreads_positions(config: Any) -> bool:
    """Whether a model has RoPE, and takes positions with gaps. An indexer of blocks does not."""
    return bool(getattr(config, "rope_parameters", None)) and not hasattr(
        config, "index_block_size"
    )


def layer_kind(config: Any, index: int) -> str:
    """Equal for two layers that the config builds alike."""
    return repr(one_layer(config, index).to_dict())


def first_of_each_kind(config: Any, sites: Iterable[Site]) -> set[Layer]:
    """One layer for each set of layers that are built alike and folded alike."""
    forms: dict[Layer, list[object]] = {}
    for site in sites:
        slices = [(site.layer.as_first(p.tensor), p.axis, p.span, p.offset) for p in site.slices]
        forms.setdefault(site.layer, []).append((site.ties, len(site.sources), *slices))
    first: dict[object, Layer] = {}
    for layer, form in forms.items():
        first.setdefault((layer_kind(config, layer.index), *form), layer)
    return set(first.values())


def reasoning_keys(config: Any) -> tuple[str, ...]:
    """The names under which a chat template gets a message's reasoning."""
    # vLLM writes gpt-oss's chats without its template, which knows reasoning by another name.
    own = ("thinking",) if getattr(config, "model_type", None) == "gpt_oss" else ()
    return ("reasoning", "reasoning_content", *own)
