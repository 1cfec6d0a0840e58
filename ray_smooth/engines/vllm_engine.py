"""One rank of a vLLM engine, in this process. Every rank runs the same prompts in step."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import LLM, SamplingParams

from ray_smooth.corpus.chunks import Chunk, runs
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.hooks import Modules, on_input
from ray_smooth.errors import SmoothError
from ray_smooth.hf import load_config
from ray_smooth.patches import runtime
from ray_smooth.plan.families import language_config
from ray_smooth.stats.recorder import Recorder

_STEP_TOKENS = {"cpu": 2048, "cuda": 16384}
_STEP_SEQUENCES = {"cpu": 16, "cuda": 128}
_BLOCK_TOKENS = 128  # the largest KV-cache block that a back end picks by default


class VllmEngine:
    def __init__(self, spec: EngineSpec, device: torch.device, rendezvous: str | None) -> None:
        runtime.prepare(rendezvous)
        self._taps = spec.taps
        tokens = spec.vllm_args.get("max_num_batched_tokens", _STEP_TOKENS[device.type])
        self._tokens = max(tokens, spec.longest + 1)
        self._sequences = spec.vllm_args.get("max_num_seqs", _STEP_SEQUENCES[device.type])
        config = load_config(spec.model)
        cached = self._tokens + (2 * self._sequences + 2) * _BLOCK_TOKENS
        defaults = {
            "seed": spec.seed,
            "max_num_seqs": self._sequences,
            "kv_cache_memory_bytes": cached * _kv_bytes(language_config(config), spec),
            "language_model_only": language_config(config) is not config,
        }
        # A prompt must be shorter than max_model_len. The one token generated is never run.
        os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        self._llm = LLM(
            str(spec.model),
            **defaults | spec.vllm_args | {"max_num_batched_tokens": self._tokens},
            dtype=spec.dtype,
            tensor_parallel_size=spec.ranks,
            max_model_len=spec.longest + 1,
            distributed_executor_backend="external_launcher",
            config_format="hf",
            load_format="safetensors",
            generation_config="vllm",
            skip_tokenizer_init=True,
            enforce_eager=True,
            enable_prefix_caching=False,
        )
        self._model: nn.Module = self._llm.apply_model(lambda model: model)[0]
        self.device = next(self._model.parameters()).device
        self._modules = Modules(self._model, spec.taps[0].layer.stack, spec.base)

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
                else:
                    feed = partial(recorder.feed, tap)
                    hooks.enter_context(runtime.attention_input(module, tap.vllm.point, feed))
            return hooks.pop_all()


def _announce(recorder: Recorder, lengths: list[int], ids_T: Tensor, positions_T: Tensor) -> None:
    if len(ids_T) != sum(lengths):
        raise SmoothError(
            f"vLLM ran {len(ids_T)} tokens in a step that should hold {sum(lengths)}. "
            "Remove engine.vllm_args that limit the batch or the KV cache."
        )
    recorder.step("source", ids_T, positions_T, lengths)


def _kv_bytes(config: Any, spec: EngineSpec) -> int:
    """An upper bound on the KV cache that one token takes on one rank."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    size = 4 if spec.dtype == "float32" else 2
    return int(2 * config.num_hidden_layers * -(-heads // spec.ranks) * dim * size)
