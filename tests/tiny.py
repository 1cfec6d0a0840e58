"""Tiny models of every family, with random norms and biases and a few large channels."""

import copy
import json
import re
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 264
SPECIAL = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    **SPECIAL,
}
LLAMA = COMMON | {"intermediate_size": 192, "num_key_value_heads": 2}
GEMMA = LLAMA | {"head_dim": 32, "query_pre_attn_scalar": 32}
OPT = COMMON | {"ffn_dim": 192, "word_embed_proj_dim": 128}
NEOX = COMMON | {"intermediate_size": 192}
NEW_FALCON = COMMON | {"new_decoder_architecture": True, "num_kv_heads": 2}
MIXTRAL = LLAMA | {"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2}
ROUTED = LLAMA | {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "head_dim": 32}
GLM_MOE = ROUTED | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "use_qk_norm": True}
# vLLM reads the last four.
HY3 = ROUTED | {"num_experts": 6, "num_hidden_layers": 3}
HY3 |= {"first_k_dense_replace": 1, "expert_hidden_dim": 64, "route_norm": True, "qk_norm": True}
SIGMOID = {"scoring_func": "sigmoid", "use_routing_bias": True}  # vLLM reads these
LATENT = LLAMA | {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 96, "v_head_dim": 32}
LATENT |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "first_k_dense_replace": 1}
LATENT |= {"moe_intermediate_size": 64, "num_experts_per_tok": 2, "n_routed_experts": 6}
LATENT |= {"n_group": 3, "topk_group": 2}
NO_AUX = SIGMOID | {"topk_method": "noaux_tc"}
SPARSE = LATENT | NO_AUX | {"index_topk": 12, "index_head_dim": 32, "index_n_heads": 16}
DELTA = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
DELTA |= {"linear_num_key_heads": 2, "linear_key_head_dim": 32}
DELTA |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
DELTA_MOE = DELTA | ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 96}
GPT_OSS = MIXTRAL | {"head_dim": 32, "sliding_window": 16}
LLAMA4 = MIXTRAL | {"head_dim": 32, "num_experts_per_tok": 1, "intermediate_size_mlp": 192}
LLAMA4 |= {"intermediate_size": 96, "no_rope_layer_interval": 2}
GEMMA4 = LLAMA | {"head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 0}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_MOE |= {"moe_intermediate_size": 64, "attention_k_eq_v": True}
GEMMA4_MOE |= {"num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {"num_hidden_layers": 4, "layer_types": 2 * GEMMA4["layer_types"]}
GEMMA4_SMALL |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
NEMOTRON = ROUTED | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-"}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "n_groups": 2}
NEMOTRON |= {"n_routed_experts": 6, "moe_shared_expert_intermediate_size": 96, "chunk_size": 16}
FAIRSEQ = {
    "vocab_size": VOCABULARY,
    "d_model": 128,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 192,
    "decoder_ffn_dim": 160,
    "decoder_start_token_id": 258,
    **SPECIAL,
}
CLIP = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
PARTIAL_MROPE = {"rope_parameters": MROPE["rope_parameters"] | {"mrope_section": [2, 1, 1]}}
LLAMA4_VISION = CLIP | {"intermediate_size": 128, "vision_output_dim": 32}
LLAMA4_VISION |= {"projector_input_dim": 32, "projector_output_dim": 32}
GEMMA4_VISION = {key: value for key, value in CLIP.items() if key != "image_size"}
GEMMA4_VISION |= {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
KIMI_VISION = {key: value for key, value in CLIP.items() if key != "image_size"}

ATTENTION = {"qk", "vo"}
NORMS = {"ln_to_qkv", "ln_to_mlp"}
GATED = ATTENTION | NORMS | {"down"}
GELU = ATTENTION | NORMS
RELU = GELU | {"relu_bridge"}
LATENTS = GATED - {"qk"} | {"q_latent", "kv_latent"}
INDEXED = LATENTS | {"index_qk"}
MAMBA = RELU | {"ln_to_mamba", "mamba_out"}
HYBRID = GATED | {"ln_to_delta", "delta_out"}


@dataclass(frozen=True)
class Family:
    model_type: str
    appliers: set  # all that are exact for it
    config: dict = field(default_factory=dict)

    @property
    def model_types(self):
        """Its own, and that of a language model inside it if the config names one."""
        inner = self.config.get("text_config", {}).get("model_type")
        return [self.model_type, *([inner] if inner else [])]


def wrapper(model_type, text, vision, appliers=GATED, **more):
    return Family(model_type, appliers, {"text_config": text, "vision_config": vision, **more})


FAMILIES = {
    "llama": Family("llama", GATED, LLAMA),
    "llama-tied-biased": Family(
        "llama",
        GATED,
        LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral-wide-heads": Family("mistral", GATED, LLAMA | {"head_dim": 64}),
    "qwen2": Family("qwen2", GATED, LLAMA),
    "qwen3": Family("qwen3", GATED, LLAMA | {"head_dim": 32}),
    "granite": Family(
        "granite", GATED, LLAMA | {"residual_multiplier": 0.3, "attention_multiplier": 0.1}
    ),
    "gemma": Family("gemma", GATED, LLAMA | {"head_dim": 32}),
    "gemma2": Family("gemma2", GATED, GEMMA | {"sliding_window": 16}),
    "gemma3": Family(
        "gemma3_text", GATED, GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "phi3": Family("phi3", GATED, LLAMA),
    "phi3-partial-rope": Family("phi3", GATED, LLAMA | {"partial_rotary_factor": 0.75}),
    "olmo2": Family("olmo2", ATTENTION | {"down"}, LLAMA),
    "cohere": Family("cohere", GATED - {"ln_to_mlp"}, LLAMA),
    "cohere-qk-norm": Family("cohere", GATED - {"ln_to_mlp"}, LLAMA | {"use_qk_norm": True}),
    "glm4": Family("glm4", GATED, LLAMA | {"head_dim": 32}),
    "opt": Family("opt", RELU, OPT),
    "opt-post-norm": Family(
        "opt", RELU - NORMS, OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 64}
    ),
    "opt-gelu-no-bias": Family(
        "opt", GELU, OPT | {"activation_function": "gelu", "enable_bias": False}
    ),
    "opt-bare-norms": Family("opt", RELU - NORMS, OPT | {"layer_norm_elementwise_affine": False}),
    "gpt2": Family("gpt2", GELU, COMMON),
    "gpt2-relu": Family("gpt2", RELU, COMMON | {"activation_function": "relu"}),
    "gpt_neox": Family("gpt_neox", GELU, NEOX),
    "gpt_neox-serial-relu": Family(
        "gpt_neox", RELU, NEOX | {"use_parallel_residual": False, "hidden_act": "relu"}
    ),
    "bloom": Family("bloom", GELU, COMMON),
    "bloom-post-norm": Family(
        "bloom", ATTENTION, COMMON | {"apply_residual_connection_post_layernorm": True}
    ),
    "falcon": Family("falcon", GELU - {"ln_to_mlp"}, COMMON),
    "falcon-two-norms": Family("falcon", GELU, NEW_FALCON),
    "falcon-one-norm": Family(
        "falcon", GELU - {"ln_to_mlp"}, NEW_FALCON | {"num_ln_in_parallel_attn": 1}
    ),
    "falcon-serial-alibi": Family(
        "falcon",
        GELU,
        COMMON | {"parallel_attn": False, "multi_query": False, "alibi": True, "bias": True},
    ),
    "mixtral": Family("mixtral", GATED, MIXTRAL),
    "granitemoe": Family("granitemoe", GATED, MIXTRAL | {"residual_multiplier": 0.3}),
    "qwen2_moe": Family(
        "qwen2_moe",
        GATED,
        ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 96, "mlp_only_layers": [1]},
    ),
    "qwen3_moe": Family("qwen3_moe", GATED, ROUTED | {"num_experts": 6}),
    "qwen3_moe-alternating": Family(
        "qwen3_moe", GATED, ROUTED | {"num_experts": 6, "decoder_sparse_step": 2}
    ),
    "glm4_moe": Family("glm4_moe", GATED, GLM_MOE),
    "hy_v3": Family("hy_v3", GATED, HY3),
    "ministral3": Family("ministral3", GATED, LLAMA | {"head_dim": 32}),
    "hunyuan_v1_dense": Family("hunyuan_v1_dense", GATED, LLAMA | {"head_dim": 32}),
    "hunyuan_v1_moe": Family(
        "hunyuan_v1_moe", GATED, LLAMA | {"head_dim": 32, "num_experts": 6, "moe_topk": 2}
    ),
    "minimax_m2": Family(
        "minimax_m2", GATED, MIXTRAL | {"head_dim": 32, "rotary_dim": 16} | SIGMOID
    ),
    "deepseek_v2": Family("deepseek_v2", LATENTS - {"q_latent"}, LATENT | {"q_lora_rank": None}),
    "deepseek_v3": Family("deepseek_v3", LATENTS, LATENT | NO_AUX),
    # transformers gives the latents' norms this epsilon whatever the config says, unlike vLLM.
    "glm4_moe_lite": Family("glm4_moe_lite", LATENTS, LATENT | NO_AUX | {"rms_norm_eps": 1e-6}),
    "deepseek_v32": Family("deepseek_v32", INDEXED, SPARSE),
    "glm_moe_dsa": Family("glm_moe_dsa", INDEXED, SPARSE | {"index_topk_pattern": "FS"}),
    "qwen3_next": Family("qwen3_next", HYBRID, DELTA_MOE | {"mlp_only_layers": [1]}),
    "qwen3_5_moe_text": Family("qwen3_5_moe_text", HYBRID, DELTA_MOE | PARTIAL_MROPE),
    "gpt_oss": Family("gpt_oss", GATED - {"down"}, GPT_OSS),
    "llama4_text": Family("llama4_text", GATED, LLAMA4),
    "gemma4_text-moe": Family("gemma4_text", GATED - {"vo"}, GEMMA4_MOE),
    "gemma4_text-shared-kv": Family("gemma4_text", GATED - ATTENTION, GEMMA4_SMALL),
    "nemotron_h": Family("nemotron_h", MAMBA, NEMOTRON),
    "nemotron_h-latent": Family(
        "nemotron_h", MAMBA | {"latent_to_experts"}, NEMOTRON | {"moe_latent_size": 96}
    ),
    "m2m_100": Family("m2m_100", RELU, FAIRSEQ),
    "mbart": Family("mbart", GELU, FAIRSEQ | {"decoder_start_token_id": None}),
    "mbart-relu": Family("mbart", RELU, FAIRSEQ | {"activation_function": "relu"}),
    "bart": Family("bart", ATTENTION, FAIRSEQ),
    "llava": wrapper("llava", LLAMA | {"model_type": "llama"}, CLIP),
    "idefics3": wrapper("idefics3", LLAMA | {"model_type": "llama"}, CLIP, pad_token_id=256),
    "mistral3": wrapper("mistral3", LLAMA | {"model_type": "mistral"}, CLIP),
    "mistral4": wrapper("mistral3", LATENT | {"model_type": "mistral4"}, CLIP, LATENTS),
    "gemma3-vision": wrapper("gemma3", GEMMA, CLIP, mm_tokens_per_image=4),
    "qwen2_vl": wrapper(
        "qwen2_vl", LLAMA | MROPE, {"depth": 1, "embed_dim": 32, "hidden_size": 128, "num_heads": 2}
    ),
    "qwen2_5_vl": wrapper("qwen2_5_vl", LLAMA | MROPE, QWEN_VISION | {"out_hidden_size": 128}),
    "qwen3_vl": wrapper(
        "qwen3_vl",
        LLAMA | MROPE | {"head_dim": 32},
        QWEN_VISION | {"out_hidden_size": 128, "deepstack_visual_indexes": []},
    ),
    "qwen3_vl_moe": wrapper(
        "qwen3_vl_moe",
        ROUTED | MROPE | {"num_experts": 6, "moe_intermediate_size": 96, "norm_topk_prob": True},
        QWEN_VISION | {"out_hidden_size": 128, "deepstack_visual_indexes": []},
    ),
    "llama4": wrapper(
        "llama4", LLAMA4 | {"use_qk_norm": False, "interleave_moe_layer_step": 2}, LLAMA4_VISION
    ),
    "gemma4": wrapper("gemma4", GEMMA4, GEMMA4_VISION, GATED - {"vo"}),
    "qwen3_5": wrapper(
        "qwen3_5", DELTA | PARTIAL_MROPE, QWEN_VISION | {"out_hidden_size": 128}, HYBRID
    ),
    "qwen3_5_moe": wrapper(
        "qwen3_5_moe", DELTA_MOE | PARTIAL_MROPE, QWEN_VISION | {"out_hidden_size": 128}, HYBRID
    ),
    "kimi_k25": wrapper(
        "kimi_k25",
        LATENT | NO_AUX,
        KIMI_VISION,
        LATENTS,
        projection_hidden_size=32,
        tie_word_embeddings=False,
        image_token_id=260,
    ),
}


MIXTURES = [name for name, f in FAMILIES.items() if "num_experts_per_tok" in f.config]


# CPU vLLM runs latent attention only at these sizes.
REAL_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
REAL_SPARSE = REAL_LATENT | {"index_head_dim": 128}


def auto_class(config):
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def build(name, seed=0, **changes):
    family = FAMILIES[name]
    if "text_config" in family.config and changes:
        changes = {"text_config": family.config["text_config"] | changes}
    # Config classes edit the dicts that they are given.
    config = transformers.AutoConfig.for_model(
        family.model_type, **copy.deepcopy(family.config | changes)
    )
    torch.manual_seed(seed)
    return plant_outliers(auto_class(config).from_config(config).eval())


@torch.no_grad()
def plant_outliers(model):
    """Fresh norms are 1 and fresh biases 0, which would hide most wrong folds."""
    for name, tensor in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        kind = type(module).__name__
        if name.endswith("bias"):
            tensor.normal_(0, 4 if name.endswith("gate_up_proj_bias") else 0.1)  # to reach a clamp
        elif "Norm" in kind:
            tensor.uniform_(0.2, 0.6)
            tensor.view(-1)[torch.randperm(tensor.numel())[:2]] *= 12
            tensor -= float(
                re.match(r"Gemma(?!4)|Qwen3Next|Qwen3_5", kind) is not None and "Gated" not in kind
            )
        elif kind.endswith(("Linear", "Conv1D")) and "lm_head" not in name:
            rows = tensor.T if kind == "Conv1D" else tensor
            rows.normal_(0, 0.5 * rows.shape[1] ** -0.5)
            rows[3::29] *= 8
        elif kind == "Conv1d":
            tensor.normal_(0, 0.5)
        elif name.endswith("A_log"):  # a state that lasts, as a trained one does
            tensor.uniform_(-4, -2)
        elif name.endswith(("sinks", "_scale")):
            tensor.uniform_(0.5, 1.5)
        elif kind.endswith("Router") and tensor.dim() == 2:
            tensor.normal_(0, tensor.shape[1] ** -0.5)
        elif kind.endswith("Experts"):
            rows = tensor.mT if kind.startswith(("GptOss", "Llama4")) else tensor
            rows.normal_(0, 0.5 * rows.shape[2] ** -0.5)
            rows[:, 3::29] *= 8
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.02)
    return model


def add_prediction_layer(tensors):
    """A multi-token-prediction layer, after the last one that the config counts."""
    last = max(int(name.split(".")[2]) for name in tensors if ".layers." in name)
    old, new = (f".layers.{index}." for index in (last, last + 1))
    tensors |= {name.replace(old, new): x.clone() for name, x in tensors.items() if old in name}


def tokenizer():
    """One token for each byte, and a BOS in front."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*alphabet, "<pad>", "<s>", "</s>"]
    inner = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<pad>",
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    if model.config.model_type == "kimi_k25":  # it misspells the layers, which vLLM would refuse
        saved = {
            n.replace(".model.blocks.", ".model.layers."): x for n, x in tensors(folder).items()
        }
        save_file(saved, folder / "model.safetensors", {"format": "pt"})
        model.config.architectures = ["KimiK25ForConditionalGeneration"]  # as it ships
        model.config.save_pretrained(folder)
        images = {"merge_kernel_size": 2, "temporal_merge_kernel_size": 4}
        images |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": images}))
    tokenizer().save_pretrained(folder)
    return folder


def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = auto_class(config).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def tensors(folder):
    return {
        k: v.clone() for path in folder.glob("*.safetensors") for k, v in load_file(path).items()
    }


def token_ids(seed=0, shape=(4, 48)):
    return torch.randint(0, 256, shape, generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model):
    inputs = {"input_ids": token_ids(99).to(model.device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids(98, (4, 20)).to(model.device)
    return model(**inputs).logits


def assert_same_logits(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)


def snapshot(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def changed(before, after):
    """The names of the tensors whose bytes differ."""
    assert before.keys() == after.keys()
    raw = lambda tensor: tensor.flatten().view(torch.uint8)  # noqa: E731
    return {name for name in before if not torch.equal(raw(before[name]), raw(after[name]))}
