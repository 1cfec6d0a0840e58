"""Makes any of transformers' language models small, with random weights and planted outliers."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ray_smooth.plan.names import is_token_table
from tests import tiny

_MOST_WEIGHTS = 30_000_000
_LAYERS = 4
# Each value, with the names that configs have for it.
_SIZES: list[tuple[Any, str]] = [
    (
        tiny.VOCABULARY,
        "vocab_size vocab_size_per_layer_input encoder_vocab_size decoder_vocab_size",
    ),
    (128, "hidden_size d_model n_embd embed_dim emb_dim embedding_size word_embed_proj_dim"),
    (128, "input_embedding_size output_embedding_size attention_hidden_size lru_width"),
    (_LAYERS, "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers"),
    (4, "num_attention_heads n_head n_heads attention_heads num_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads"),
    (32, "head_dim d_head v_head_dim kv_channels"),
    (192, "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size dim_ff"),
    (192, "encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size"),
    (64, "moe_intermediate_size expert_ffn_hidden_size"),
    (96, "shared_expert_intermediate_size shared_intermediate_size share_expert_dim"),
    (96, "moe_shared_expert_intermediate_size"),
    (6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace"),
    (64, "q_lora_rank kv_lora_rank"),
    (16, "qk_rope_head_dim rotary_dim"),
    (32, "qk_nope_head_dim index_head_dim linear_key_head_dim linear_value_head_dim"),
    (4, "index_n_heads linear_num_key_heads linear_num_value_heads"),
    (12, "index_topk"),
    (8, "mamba_n_heads mamba_num_heads"),
    (32, "mamba_d_head mamba_head_dim"),
    (16, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size"),
    (1, "mamba_n_groups n_groups"),
    (16, "hidden_size_per_layer_input"),
    (0, "num_kv_shared_layers"),
    (True, "is_decoder"),
    (False, "use_cache"),
    (32, "linear_head_dim"),
    (4, "linear_num_heads"),
    (128, "out_hidden_size projector_hidden_size projection_intermediate_size"),
    *((number, name) for name, number in tiny.SPECIAL.items()),
]
_BY_NAME = {name: value for value, names in _SIZES for name in names.split()}
# What those sizes leave inconsistent or large, or what lacks a kind of layer, in some families.
_HYBRID = ["linear_attention", "full_attention"] * 2
_CLAMPED = {"swiglu_limits": [3.0] * _LAYERS, "swiglu_limits_shared": [3.0] * _LAYERS}
_OWN: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": tiny.MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 32, "index_topk": 4},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 256},
    "glm5_next_text": {"qk_rope_head_dim": 0, "head_dim": 0, "index_kpool": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"num_experts_per_tok": 1},
    "longcat_flash": {"head_dim": 16, "qk_head_dim": 48, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 3,
    },
    "qwen4_exp_text": {
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 12, "indexer_compress_ratio": 4, "hc_lowrank": 32},
        **tiny.MROPE,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * _LAYERS},
    "step3p5": _CLAMPED | {"num_sliding_attention_heads": 4, "sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(model_type: str) -> Any:
    """Raises if no small config builds a model that runs."""
    config = transformers.AutoConfig.for_model(model_type, **_settings(model_type))
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if causal else tiny.auto_class(config)
    with torch.device("meta"):
        weights = auto.from_config(config).num_parameters()
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    model = tiny.plant_outliers(auto.from_config(config).float().eval())
    for name, table in model.named_buffers():
        if is_token_table(name):
            table.copy_(
                torch.rand(len(table), _BY_NAME["num_experts"]).topk(table.shape[1]).indices
            )
    if not tiny.logits(model).isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _settings(model_type: str) -> dict[str, Any]:
    return dict(_small(transformers.CONFIG_MAPPING[model_type]())) | _OWN.get(model_type, {})


def _small(usual: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(usual):
        name, value = field.name, vars(usual).get(field.name)
        if isinstance(value, transformers.PreTrainedConfig):
            inner = dict(_small(value)) | _OWN.get(value.model_type, {})
            yield name, inner | ({"model_type": value.model_type} if value.model_type else {})
        elif name == "num_key_value_heads" and hasattr(usual, "kv_lora_rank"):
            yield name, _BY_NAME["num_attention_heads"]
        elif name in _BY_NAME and not isinstance(value, list | tuple | dict):
            yield name, _BY_NAME[name]
        elif name == "depth":
            yield name, 1
        elif name == "decoder_start_token_id" or (name.endswith("_token_id") and value):
            yield name, tiny.VOCABULARY - 1
