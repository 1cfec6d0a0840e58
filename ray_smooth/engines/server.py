"""One rank of a vLLM engine that has no hooks, and runs a checkpoint as a server would."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ray_smooth.corpus.chunks import scored
from ray_smooth.corpus.pictures import Pictures
from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.rank import vllm_errors
from ray_smooth.engines.writer import LIKELIEST
from ray_smooth.errors import SmoothError
from ray_smooth.patches import check


class CannotServe(SmoothError):
    """vLLM could not load a checkpoint."""


@dataclass(frozen=True)
class Served:
    log_probs: list[float]  # of each token whose prediction counts, end to end
    continuations: list[list[int]]  # the likeliest tokens after each prompt
    answers: list[list[int]]  # to each question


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
        if not spec.export:
            cure += " With engine=transformers, only evaluate.served needs vLLM."
        with vllm_errors(device, cure, CannotServe):
            from ray_smooth.engines.vllm_start import start_llm

            check.require()
            on = torch.device(device)
            self._llm = start_llm(spec.on(on), on, rendezvous)[0]

    def predict(
        self,
        sequences: Sequence[tuple[np.ndarray, Pictures | None]],
        prompts: Sequence[Prompt],
        questions: Sequence[Prompt] = (),
        stops: Sequence[int] = (),
    ) -> Served:
        """Score the sequences, continue each prompt, and answer each question."""
        log_probs = []
        for ids, pictures in sequences:  # one at a time, since each position's logits are held
            once = Prompt("0", ids, pictures, 1)
            scores = self._generate([once], prompt_logprobs=0)[0].prompt_logprobs
            places = np.flatnonzero(scored(ids, pictures)[:-1]) + 1
            log_probs += [scores[place][int(ids[place])].logprob for place in places]
        answers = list(self.write(questions, stops).values())
        return Served(log_probs, _tokens(self._generate(prompts)), answers)

    def write(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> dict[str, list[int]]:
        """As `Writer.write`."""
        outputs = self._generate(prompts, top_k=LIKELIEST, stop_token_ids=list(stops))
        return dict(zip((one.key for one in prompts), _tokens(outputs), strict=True))

    def _generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Any]:
        from vllm import SamplingParams

        from ray_smooth.engines.vllm_start import as_prompt, require_same_tokens

        outputs = self._llm.generate(
            [as_prompt(one.ids, one.pictures) for one in prompts],
            [
                SamplingParams(
                    max_tokens=one.room,
                    temperature=one.temperature,
                    seed=one.seed,
                    detokenize=False,
                    **options,
                )
                for one in prompts
            ],
            use_tqdm=False,
        )
        for prompt, output in zip(prompts, outputs, strict=True):
            require_same_tokens(output, prompt.ids)
        return outputs


def _tokens(outputs: Sequence[Any]) -> list[list[int]]:
    return [list(one.outputs[0].token_ids) for one in outputs]
