"""What vLLM and SGLang can do with each family."""

from typing import Any

from ray_smooth.plan.configs import has_delta_nets, has_latent, has_mamba, language_config
from ray_smooth.plan.site import Outer

# The model types whose classes in vLLM 0.36 give a scheme to a part outside the stacks.
_WITH_BOTH_ENDS = (
    *("llama", "llama4_text", "mistral", "ministral3", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text", "granite", "gemma"),
    *("gemma3_text", "phi3", "olmo2", "glm4", "hunyuan_v1_dense", "hunyuan_v1_moe", "minimax_m2"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "nemotron_h"),
)
_QUANTIZED_IN_VLLM = {
    "embedding": _WITH_BOTH_ENDS,
    "head": (
        *(*_WITH_BOTH_ENDS, "mixtral", "granitemoe", "glm4_moe", "hy_v3"),
        *("deepseek_v32", "glm_moe_dsa", "gemma4_text", "qwen3_5_text", "qwen3_5_moe_text"),
    ),
    "tower": (
        *("llava", "idefics3", "mistral3", "gemma3", "gemma4", "qwen2_vl", "qwen2_5_vl"),
        *("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    ),
}


def vllm_quantizes(config: Any, part: Outer) -> bool:
    """Whether vLLM's class for the model gives a scheme to such a part outside the stacks."""
    if part == "predictor":
        return True
    own = config if part == "tower" else language_config(config)
    return own.model_type in _QUANTIZED_IN_VLLM[part]


def has_plain_tower_mlps(config: Any) -> bool:
    """vLLM gives the MLPs of a SigLIP tower no scheme, unless 64 divides their sizes."""
    tower = getattr(config, "vision_config", None)
    is_siglip = tower is not None and tower.model_type == "siglip_vision_model"
    return bool(is_siglip and tower and (tower.hidden_size % 64 or tower.intermediate_size % 64))


def sglang_reads_mxfp4_experts(config: Any) -> bool:
    """Only some of its classes rename their tensors to those of its kernel."""
    kind = language_config(config).model_type
    return has_latent(language_config(config)) or kind.startswith(("qwen3_5", "granitemoe"))


def suits_any_vllm(config: Any) -> bool:
    """False where CPU vLLM runs a language model only at some sizes or dtypes, or not at all."""
    mixers = has_latent(config) or has_delta_nets(config) or has_mamba(config)
    return not mixers and config.model_type not in ("gpt_oss", "llama4_text", "minimax_m2")


def vllm_needs_tokenizer(config: Any) -> bool:
    """Whether vLLM looks up a whole model's image token as it starts, even for text alone."""
    return bool(config.model_type == "kimi_k25")
