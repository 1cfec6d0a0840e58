"""One rank of a vLLM engine that has no hooks, and runs a checkpoint as a server would."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.rank import vllm_errors
from ray_smooth.errors import SmoothError
from ray_smooth.patches import check


class CannotServe(SmoothError):
    """vLLM could not load a checkpoint."""


@dataclass(frozen=True)
class Served:
    log_probs: list[float]  # of each token but a sequence's first, end to end
    continuations: list[list[int]]  # the likeliest tokens after each prompt


class Server:
    """It starts as a `Rank` does. Every rank must get the same calls."""

    def __init__(
        self,
        spec: EngineSpec,
        number: int,
        device: str,
        threads: int,
        folder: Path,
        rendezvous: str | None,
    ) -> None:
        torch.set_num_threads(threads)
        cure = f"The checkpoint in {spec.model} may need other hardware, or another vLLM."
        with vllm_errors(device, cure, CannotServe):
            from ray_smooth.engines.vllm_start import start_llm

            check.require()
            on = torch.device(device)
            self._llm = start_llm(spec.on(on), on, rendezvous)[0]

    def predict(
        self, sequences: Sequence[list[int]], prompts: Sequence[tuple[list[int], int]]
    ) -> Served:
        """Score the sequences, and continue each prompt by at most its number of tokens."""
        log_probs = []
        for ids in sequences:  # one at a time, since each position's logits are held
            scores = self._generate(ids, max_tokens=1, prompt_logprobs=0).prompt_logprobs
            log_probs += [at[token].logprob for at, token in zip(scores[1:], ids[1:], strict=True)]
        outputs = (self._generate(ids, max_tokens=count).outputs[0] for ids, count in prompts)
        return Served(log_probs, [list(output.token_ids) for output in outputs])

    def _generate(self, ids: list[int], **options: int) -> Any:
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, detokenize=False, **options)
        return self._llm.generate([{"prompt_token_ids": ids}], sampling, use_tqdm=False)[0]
