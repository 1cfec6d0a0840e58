"""Has a model write on prompts, in transformers. `Server` does the same in vLLM."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.corpus.prompts import Prompt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.sight import PICTURES, with_pixels
from ray_smooth.utils.pulse import step_done

LIKELIEST = 60  # tokens are drawn from


class NoRoomToWrite(SmoothError):
    pass


class Writer:
    """It starts as a `Rank` does."""

    def __init__(
        self,
        spec: EngineSpec,
        number: int,
        device: str,
        threads: int,
        folder: Path,
        rendezvous: str | None,
    ) -> None:
        from ray_smooth.engines.transformers_engine import has_room, load_whole

        torch.set_num_threads(threads)
        self._device = torch.device(device)
        self._spec = spec.on(self._device)
        weights = Weights.open(Source(spec.model, None, trusted=spec.trusted))
        if spec.stream is None and not has_room(self._spec, weights, self._device):
            raise NoRoomToWrite("The device has too little free memory for the whole model.")
        self._model = load_whole(self._spec, weights, self._device)

    def write(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> dict[str, list[int]]:
        """What follows each prompt, by its key, through the first of the `stops`."""
        texts = [one for one in prompts if not one.pictures]
        found: dict[str, list[int]] = {}
        for batch in filter(None, [texts, *([one] for one in prompts if one.pictures)]):
            found |= self._write_batch(batch, stops)
        return found

    @torch.inference_mode()
    def _write_batch(self, prompts: Sequence[Prompt], stops: Sequence[int]) -> dict[str, list[int]]:
        """All the sequences are at one position, so none needs padding or a mask.

        One whose prompt goes on takes its next token from there. One that has ended leaves.
        """
        spec, position = self._spec, min(len(one.ids) for one in prompts)
        written: dict[str, list[int]] = {one.key: [] for one in prompts}
        lots = {one.key: np.random.default_rng(one.seed).random(one.room) for one in prompts}
        ids_BT = torch.from_numpy(np.stack([one.ids[:position] for one in prompts]))
        batch = {"input_ids": ids_BT.long().to(self._device), PICTURES: prompts[0].pictures}
        inputs: dict[str, Any] = with_pixels(batch, spec.model, spec.trusted, self._model.dtype)
        while True:
            output = self._model(**inputs, use_cache=True, logits_to_keep=1)
            own_lots = [lots[one.key][len(written[one.key])] for one in prompts]
            logits_BV, rows, tokens = output.logits[:, -1].float(), [], []
            logits_BV /= logits_BV.new_tensor([[one.temperature] for one in prompts])
            for row, token in enumerate(_draw(logits_BV, own_lots)):
                prompt, own = prompts[row], written[prompts[row].key]
                if position < len(prompt.ids):
                    token = int(prompt.ids[position])
                else:
                    own.append(token)
                if not own or (len(own) < prompt.room and token not in stops):
                    rows.append(row)
                    tokens.append([token])
            if not rows:
                return written
            if len(rows) < len(prompts):
                output.past_key_values.reorder_cache(torch.tensor(rows, device=self._device))
            prompts, position = [prompts[row] for row in rows], position + 1
            inputs = {"input_ids": torch.tensor(tokens, device=self._device)}
            inputs["past_key_values"] = output.past_key_values
            step_done()


def _draw(logits_BV: Tensor, lots: Sequence[float]) -> list[int]:
    """A token for each sequence, by its own lot between 0 and 1. So the others do not change it."""
    logits_BK, tokens_BK = logits_BV.topk(min(LIKELIEST, logits_BV.shape[1]))
    below_BK = logits_BK.softmax(1).cumsum(1)[:, :-1] < logits_BK.new_tensor(lots)[:, None]
    return tokens_BK.gather(1, below_BK.sum(1, keepdim=True))[:, 0].tolist()
