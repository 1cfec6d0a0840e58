"""One rank of a vLLM engine, in this process. Every rank runs the same prompts at once."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm import LLM, SamplingParams

from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Chunk, runs
from ray_smooth.engines.base import EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import Modules, hooked_taps, on_input
from ray_smooth.modeling.loading import load_config
from ray_smooth.patches import check, experts, runtime, variables
from ray_smooth.plan.configs import has_latent, language_config, vllm_needs_tokenizer
from ray_smooth.plan.site import Layer, Slice
from ray_smooth.plan.sizes import kv_bytes, state_bytes
from ray_smooth.scales.channels import as_matrix
from ray_smooth.stats.recorder import Recorder
from ray_smooth.utils.scratch import scratch

ExpertTap = Callable[[experts.Feed], AbstractContextManager[None]]

_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_BATCH_SEQUENCES = {"cpu": 16, "cuda": 128}
_BLOCK_TOKENS = 128  # the largest KV-cache block that a back end picks by default


class VllmEngine:
    def __init__(self, spec: EngineSpec, device: torch.device, rendezvous: str | None) -> None:
        check.require()
        runtime.prepare(rendezvous)
        self._taps = hooked_taps(spec.taps)
        tokens = spec.vllm_args.get("max_num_batched_tokens", _BATCH_TOKENS[device.type])
        self._tokens = max(tokens, spec.longest + 1)
        self._sequences = spec.vllm_args.get("max_num_seqs", _BATCH_SEQUENCES[device.type])
        config = load_config(spec.model, spec.trusted)
        cached = self._tokens + (2 * self._sequences + 2) * _BLOCK_TOKENS
        language = language_config(config)
        cache_bytes = cached * kv_bytes(language, spec.dtype, spec.ranks)
        cache_bytes += (self._sequences + 2) * state_bytes(language, spec.ranks)
        defaults: dict[str, Any] = {
            "seed": spec.seed,
            "max_num_seqs": self._sequences,
            "kv_cache_memory_bytes": cache_bytes,
            "language_model_only": language is not config,
        }
        if spec.gate_up_rows and device.type == "cuda":
            defaults["moe_backend"] = "triton"  # the one whose activation can be read
        if has_latent(language) and device.type == "cpu":
            # vLLM's CPU kernel for RoPE misreads the sliced queries of latent attention.
            defaults["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
            if spec.dtype != "bfloat16":  # the only dtype of the back end that vLLM picks with AMX
                defaults["attention_backend"] = "CPU_MLA"
        # A prompt must be shorter than max_model_len. The one token generated is never run.
        os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        with _without_other_weights(spec.model) as folder:
            self._llm = LLM(
                str(folder),
                **defaults | spec.vllm_args | {"max_num_batched_tokens": self._tokens},
                dtype=spec.dtype,
                tensor_parallel_size=spec.ranks,
                max_model_len=spec.longest + 1,
                distributed_executor_backend="external_launcher",
                config_format="hf",
                load_format="safetensors",
                generation_config="vllm",
                skip_tokenizer_init=not vllm_needs_tokenizer(config),
                trust_remote_code=spec.trusted,
                enforce_eager=True,
                enable_prefix_caching=False,
            )
        self._model: nn.Module = self._llm.apply_model(lambda model: model)[0]
        self.device = next(self._model.parameters()).device
        self._modules = Modules(self._model, spec.taps[0].layer.stack, spec.base)
        runtime.refuse_fused_attention(self._model)
        runtime.stop_after(self._model, spec.taps[-1].layer.index + 1)
        self._expert_taps = (
            self._tap_experts(spec) if variables.enabled(variables.STATISTICS) else {}
        )

    def _tap_experts(self, spec: EngineSpec) -> dict[Layer, ExpertTap]:
        taps: dict[Layer, ExpertTap] = {}
        stacked = [name for layer in spec.layers if layer.experts for name in layer.experts.stacked]
        weights = cache(lambda: Weights.open(Source(spec.model, None), stacked))
        quantized = bool(Source(spec.model, None).quantization())
        for tap in self._taps:
            if tap.vllm and tap.layer.experts and tap.expert is not None:
                runner = self._modules.get(tap.layer, tap.vllm.module)
                layer = experts.routed_experts(runner, tap.layer.experts.name)
                # A quantized kernel fuses the activation away.
                if experts.runs_on_triton(layer) and not quantized:
                    taps[tap.layer] = partial(experts.kernel_tap, layer)
                else:
                    rank = layer.moe_config.tp_rank
                    rows = _gate_up(weights(), spec.gate_up_rows[tap.layer], rank, spec.ranks)
                    # Decoded rows would not fit beside a model that needs quantizing to fit.
                    rows = rows.to("cpu" if quantized else self.device, getattr(torch, spec.dtype))
                    taps[tap.layer] = partial(experts.recomputed_tap, layer, rows)
        return taps

    def run(self, chunk: Chunk, recorder: Recorder) -> None:
        sequences, lengths = chunk.streams["source"], chunk.lengths["source"]
        sampling = SamplingParams(max_tokens=1, detokenize=False, temperature=0)
        with self._attach(recorder):
            for run in runs(lengths, self._tokens, self._sequences):
                prompts: Any = [{"prompt_token_ids": ids.tolist()} for ids in sequences[run]]
                with runtime.before_forward(
                    self._model, partial(_announce, recorder, lengths[run])
                ):
                    self._llm.generate(prompts, sampling, use_tqdm=False)

    def _attach(self, recorder: Recorder) -> ExitStack:
        with ExitStack() as hooks:
            for tap in self._taps:
                assert tap.vllm
                module = self._modules.get(tap.layer, tap.vllm.module)
                if tap.vllm.point == "input":
                    hook = partial(on_input, recorder.feed, tap)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                elif tap.vllm.point == "output":
                    norm = self._modules.get(tap.layer, tap.vllm.norm) if tap.vllm.norm else None
                    feed = partial(recorder.feed, tap)
                    hooks.enter_context(runtime.linear_output(module, tap.vllm, norm, feed))
                elif tap.expert is None:
                    feed = partial(recorder.feed, tap)
                    hooks.enter_context(runtime.attention_input(module, tap.vllm, feed))
            sample = variables.enabled(variables.ROWS)
            for layer, tap_experts in self._expert_taps.items():
                hooks.enter_context(
                    tap_experts(partial(recorder.feed_experts, layer, sample=sample))
                )
            return hooks.pop_all()


@contextmanager
def _without_other_weights(model: Path) -> Iterator[Path]:
    """A folder that has only the weights that we convert. vLLM would load stray ones over them."""
    source = Source(model, None)
    small = [name for name in source.other_files()[0] if not name.endswith(".safetensors")]
    with scratch("model") as folder:
        source.link_into(folder, [*small, *source.shards()])
        yield folder


def _gate_up(weights: Weights, rows: Sequence[Sequence[Slice]], rank: int, ranks: int) -> Tensor:
    """This rank's rows of each expert's gate, and then of its up."""

    def own(part: Slice) -> Tensor:
        return as_matrix(weights.read(part.tensor), part.axis, part.span).T.chunk(ranks)[rank]

    return torch.stack([torch.cat([own(part) for part in parts]) for parts in rows])


def _announce(recorder: Recorder, lengths: list[int], ids_T: Tensor, positions_T: Tensor) -> None:
    if len(ids_T) != sum(lengths):
        raise SmoothError(
            f"vLLM ran {len(ids_T)} tokens in a batch that should hold {sum(lengths)}. "
            "Remove engine.vllm_args that limit the batch or the KV cache."
        )
    recorder.begin_batch("source", ids_T, positions_T, lengths)
