"""One rank of a vLLM engine, in this process. Every rank runs the same prompts at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.distributed import get_tensor_model_parallel_rank, tensor_model_parallel_all_gather

from ray_smooth.checkpoint.channels import as_matrix
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.chunks import Chunk, runs
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.vllm_start import as_prompt, require_same_tokens, start_llm
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.hooks import Modules, hooked_taps, on_input
from ray_smooth.patches import check, experts, runtime, variables
from ray_smooth.plan.site import Layer, Slice, Tap
from ray_smooth.stats.recorder import Recorder
from ray_smooth.utils.patching import replaced

ExpertTap = Callable[[experts.Feed], AbstractContextManager[None]]


class VllmEngine:
    def __init__(self, spec: EngineSpec, device: torch.device, rendezvous: str | None) -> None:
        self._taps, self._ranks = hooked_taps(spec.taps), spec.ranks
        self._derives = spec.reference is not None
        check.require()
        runtime.split_gathered_heads()
        self._llm, options = start_llm(spec, device, rendezvous)
        self._tokens, self._sequences = options["max_num_batched_tokens"], options["max_num_seqs"]
        self._sees = spec.pictures > 0
        if self._sees:  # the model then gets no ids, and positions that a picture's tokens share
            self._sequences = 1
        self._model: nn.Module = self._llm.apply_model(lambda model: model)[0]
        self.device = next(self._model.parameters()).device
        self._modules = Modules(self._model, spec.taps[0].layer.stack, spec.base)
        self._fused = runtime.fused_modules(self._model)
        self._step_tokens = 0
        runtime.refuse_fused_attention(self._model)
        runtime.stop_after(self._model, spec.taps[-1].layer.index + 1)
        self._expert_taps = (
            self._tap_experts(spec) if variables.enabled(variables.STATISTICS) else {}
        )

    def _module(self, tap: Tap) -> nn.Module:
        """The module to hook for a tap."""
        assert tap.vllm
        names = self._derived_names(tap) if self._derives else ()
        found = (name for name in names if self._modules.has(tap.layer, name))
        return self._modules.get(tap.layer, next(found, tap.vllm.module))

    def _derived_names(self, tap: Tap) -> Iterator[str]:
        """The checkpoint's name and transformers', and those of the matrices they are fused in."""
        assert tap.vllm
        for name in (tap.vllm.module, tap.address.module):
            parent, dot, leaf = name.rpartition(".")
            yield from (f"{parent}{dot}{fused}" for fused in self._fused.get(leaf, ()))
            yield name

    def _tap_experts(self, spec: EngineSpec) -> dict[Layer, ExpertTap]:
        taps: dict[Layer, ExpertTap] = {}
        stacked = [name for layer in spec.layers if layer.experts for name in layer.experts.stacked]
        weights = cache(lambda: Weights.open(Source(spec.model, None), stacked))
        quantized = bool(Source(spec.model, None).quantization())
        for tap in self._taps:
            if tap.vllm and tap.layer.experts and tap.expert is not None:
                layer = experts.routed_experts(self._module(tap), tap.layer.experts.name)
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
        sources, lengths = chunk.sources, chunk.lengths["source"]
        sampling = SamplingParams(max_tokens=1, detokenize=False, temperature=0)
        with self._attach(recorder):
            for run in runs(lengths, self._tokens, self._sequences):
                self._step_tokens, own = sum(lengths[run]), [ids for ids, _ in sources[run]]
                with runtime.before_forward(self._model, partial(self._announce, recorder, own)):
                    prompts = [as_prompt(*one) for one in sources[run]]
                    outputs = self._llm.generate(prompts, sampling, use_tqdm=False)
                require_same_tokens(outputs[0], own[0])

    def _announce(
        self, recorder: Recorder, own: list[np.ndarray], ids_T: Tensor | None, positions_T: Tensor
    ) -> None:
        if len(positions_T) != self._step_tokens:
            raise SmoothError(
                f"vLLM ran {len(positions_T)} tokens in a batch that should hold "
                f"{self._step_tokens}. Remove engine.vllm_args that limit the batch or the KV "
                "cache, or use engine=transformers."
            )
        if ids_T is None or self._sees:
            ids_T = torch.from_numpy(own[0]).to(self.device)
            positions_T = torch.arange(len(ids_T), device=self.device)
        recorder.begin_batch("source", ids_T, positions_T, list(map(len, own)))

    def _attach(self, recorder: Recorder) -> ExitStack:
        with ExitStack() as hooks:
            for tap in self._taps:
                assert tap.vllm
                module, feed = self._module(tap), partial(self._feed, recorder)
                if tap.vllm.point == "input":
                    # The activation before it would hand over its output already quantized.
                    hooks.enter_context(replaced(module, "requires_unquantized_input", True))
                    hook = partial(on_input, feed, tap)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                elif tap.vllm.point == "output":
                    norm = self._modules.get(tap.layer, tap.vllm.norm) if tap.vllm.norm else None
                    hooks.enter_context(
                        runtime.linear_output(module, tap.vllm, norm, partial(feed, tap))
                    )
                elif tap.expert is None:
                    hooks.enter_context(
                        runtime.attention_input(module, tap.vllm, partial(feed, tap))
                    )
            sample = variables.enabled(variables.ROWS)
            for layer, tap_experts in self._expert_taps.items():
                hooks.enter_context(
                    tap_experts(partial(recorder.feed_experts, layer, sample=sample))
                )
            return hooks.pop_all()

    def _feed(self, recorder: Recorder, tap: Tap, x: Tensor) -> None:
        """Record this rank's channels. vLLM's Transformers back end gives some to every rank."""
        parts, width = self._ranks // tap.replication(self._ranks), x.numel() // self._step_tokens
        if parts > 1 and width == tap.width:
            own = get_tensor_model_parallel_rank() // tap.replication(self._ranks)
            x = x.reshape(-1, width).chunk(parts, 1)[own].contiguous()
        elif self._derives and parts == 1 < self._ranks and width * self._ranks == tap.width:
            x = tensor_model_parallel_all_gather(x.reshape(-1, width).contiguous())
        recorder.feed(tap, x)


def _gate_up(weights: Weights, rows: Sequence[Sequence[Slice]], rank: int, ranks: int) -> Tensor:
    """This rank's rows of each expert's gate, and then of its up."""

    def own(part: Slice) -> Tensor:
        return as_matrix(weights.read(part.tensor), part.axis, part.span).T.chunk(ranks)[rank]

    return torch.stack([torch.cat([own(part) for part in parts]) for parts in rows])
