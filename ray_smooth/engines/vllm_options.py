"""The arguments that a vLLM engine starts with. They need neither vLLM nor a device to work out."""

from dataclasses import dataclass
from typing import Any

from ray_smooth.engines.base import EngineSpec
from ray_smooth.plan.configs import KEPT_KEYS, has_latent, language_config
from ray_smooth.plan.servers import vllm_needs_tokenizer
from ray_smooth.plan.sizes import kv_bytes, state_bytes

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_BATCH_SEQUENCES = {"cpu": 16, "cuda": 128}
_BLOCK_TOKENS = 128  # the largest KV-cache block that a back end picks by default
_BLACKWELL = 10  # the major compute capability


@dataclass(frozen=True)
class Step:
    """The most that an engine runs at once, and the KV cache that each rank needs for that."""

    tokens: int
    sequences: int
    cache_bytes: int


def largest_step(spec: EngineSpec, language: Any, device: str) -> Step:
    """No step is larger than the largest chunk. `language` is the language model's config."""
    usual = min(_BATCH_TOKENS[device], spec.chunk_tokens or _BATCH_TOKENS[device])
    tokens = max(spec.vllm_args.get("max_num_batched_tokens", usual), spec.longest + 1)
    usual = min(_BATCH_SEQUENCES[device], spec.chunk_sequences or _BATCH_SEQUENCES[device])
    sequences = min(spec.vllm_args.get("max_num_seqs", usual), tokens)
    cached = (sequences * spec.longest if spec.writes else tokens) + (
        2 * sequences + 2
    ) * _BLOCK_TOKENS
    size = cached * kv_bytes(language, spec.dtype, spec.ranks)
    return Step(tokens, sequences, size + (sequences + 2) * state_bytes(language, spec.ranks))


def llm_environment(spec: EngineSpec, capability: float) -> dict[str, str]:
    """The variables that depend on the GPU, given its compute capability."""
    if spec.export:
        low, high = spec.export.strict_on
        return {"VLLM_STRICT_QUANT_SCHEME": str(int(low <= capability < high))}
    # On Blackwell, DeepGEMM takes only steps that are powers of two.
    return {"VLLM_USE_DEEP_GEMM": "0"} if capability >= _BLACKWELL else {}


def llm_options(spec: EngineSpec, config: Any, capability: int | None) -> dict[str, Any]:
    """`capability` is the GPU's major compute capability, or None on a CPU."""
    language = language_config(config)
    step = largest_step(spec, language, "cpu" if capability is None else "cuda")
    defaults: dict[str, Any] = {
        "seed": spec.seed,
        "kv_cache_memory_bytes": step.cache_bytes,
        "language_model_only": language is not config and not spec.pictures,
    }
    if spec.pictures:
        limits = {"image": spec.pictures, "video": 0, "audio": 0}
        defaults |= {"limit_mm_per_prompt": limits, "mm_processor_cache_gb": 0}
        defaults["skip_mm_profiling"] = True  # the cache has a fixed size
    if spec.writes and capability is None:  # the CPU build fails on a seeded prompt that it splits
        defaults["enable_chunked_prefill"] = False
    if spec.export:  # vLLM would let a quantized checkpoint lack tensors
        defaults["model_loader_extra_config"] = {"enable_weights_track": True}
    defaults |= (
        _on_cpu(spec, language) if capability is None else _on_gpu(spec, language, capability)
    )
    # vLLM refuses a default of ours beside the user's own group of such settings.
    for name, group in _GROUPS.items():
        if group in spec.vllm_args:
            defaults.pop(name, None)
    return (defaults | spec.vllm_args) | {
        "max_num_batched_tokens": step.tokens,
        "max_num_seqs": step.sequences,
        "dtype": (capability and spec.export and spec.export.dtype) or spec.dtype,
        "tensor_parallel_size": spec.ranks,
        "max_model_len": spec.longest + 1,  # a prompt must be shorter than this
        "distributed_executor_backend": "external_launcher",
        "config_format": "hf",
        "load_format": "safetensors",
        "generation_config": "vllm",
        "skip_tokenizer_init": not (spec.pictures or vllm_needs_tokenizer(config)),
        "trust_remote_code": spec.trusted,
        "enforce_eager": True,
        "enable_prefix_caching": False,
    }


_GROUPS = {"attention_backend": "attention_config"}
_GROUPS |= dict.fromkeys(("enable_flashinfer_autotune", "linear_backend"), "kernel_config")


def _on_gpu(spec: EngineSpec, language: Any, capability: int) -> dict[str, Any]:
    # The cache has a fixed size, so this only sets how much of the GPU must be free at the start.
    options: dict[str, Any] = {"gpu_memory_utilization": 0.05}
    if spec.gate_up_rows:  # Triton's activation can be read, but it takes no NVFP4
        options["moe_backend"] = "marlin" if spec.has_nvfp4 else "triton"
    if spec.export and spec.export.linear_backend:
        options["linear_backend"] = spec.export.linear_backend
    if capability >= _BLACKWELL:  # FlashInfer, the default there, needs nvcc and contacts NVIDIA
        options["enable_flashinfer_autotune"] = False
        if not has_latent(language):
            options["attention_backend"] = "TRITON_ATTN"
        elif not getattr(language, KEPT_KEYS, None):
            options["attention_backend"] = "TRITON_MLA"
        elif capability == _BLACKWELL:  # later ones have sparse attention only in FlashInfer
            options["attention_backend"] = "FLASHMLA_SPARSE"
    return options


def _on_cpu(spec: EngineSpec, language: Any) -> dict[str, Any]:
    if not has_latent(language):
        return {}
    # vLLM's CPU kernel for RoPE misreads the sliced queries of latent attention.
    options: dict[str, Any] = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    if spec.dtype != "bfloat16":  # the only dtype of the back end that vLLM picks with AMX
        options["attention_backend"] = "CPU_MLA"
    return options
