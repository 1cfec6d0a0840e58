"""Draws examples for one model, from a file or from the shipped text, and makes corpora of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.encode import Encoder, Example, Sight
from ray_smooth.corpus.prompts import at_full_length
from ray_smooth.corpus.sample import Request, sample
from ray_smooth.corpus.shipped import SHIPPED_HELD_OUT, Shipped
from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import most_tokens, unswitched_length
from ray_smooth.settings.schema import Settings
from ray_smooth.utils.notes import note


@dataclass(frozen=True)
class Drawing:
    settings: Settings
    tokenizer: Callable[[], Any]
    config: Any  # the language model's
    clock: Clock
    sight: Sight | None
    asks: bool  # whether the model is to answer the records' prompts

    def other_text(
        self, path: str, samples: int, length: int, spare: int = 0
    ) -> tuple[list[Example], list[Example]]:
        own: dict[str, Any] = {"path": path, "samples": samples, "length": length}
        if path == str(SHIPPED_HELD_OUT):
            own["column"] = None
        data = self.settings.data.model_copy(update=own)
        return self.sample(Request("evaluate", data, self.settings.seed, spare))

    def sample(self, request: Request) -> tuple[list[Example], list[Example]]:
        length = self.length(request.data.length)
        arguments = self.tokenizer, self.config, length, self.clock, self.sight, self.asks
        return sample(request, Encoder(*arguments))

    def shipped(self, held_out: bool = False) -> Shipped:
        settings = self.settings
        length = self.length(settings.evaluate.length if held_out else settings.data.length)
        encoder = Encoder(self.tokenizer, self.config, length, self.clock)
        return Shipped(encoder, settings.seed, held_out)

    def length(self, wanted: int) -> int:
        length = min(wanted, most_tokens(self.config))
        if length < wanted:
            note(f"The model takes at most {length} tokens, so sequences are cut to that.")
        return unswitched_length(self.config, length)

    def corpus(self, examples: Sequence[Example], origin: str) -> Corpus:
        config, sources = self.config, list(map(at_full_length, examples))
        if max(map(len, sources), default=0) < 2 or not all(map(len, sources)):
            raise SmoothError(f"{origin} holds too little text: no sequence of 2 tokens or more.")
        streams = {"source": sources}
        if config.is_encoder_decoder:
            if any(one.target is None for one in examples):
                note('Where the data has no "target", the decoder reads the source.')
            targets = (one.source if one.target is None else one.target for one in examples)
            streams["target"] = [_shift(target, config) for target in targets]
        highest = max(int(ids.max()) for stream in streams.values() for ids in stream)
        if highest >= config.vocab_size:
            raise SmoothError(
                f"The tokenizer gave the id {highest}, and the model has {config.vocab_size} ids."
            )
        chunks = make_chunks(streams, [one.pictures for one in examples])
        left_out = Counter(kind for one in examples for kind in one.left_out)
        return Corpus(chunks, origin, [one.where for one in examples], dict(left_out))


def _shift(target: np.ndarray, config: Any) -> np.ndarray:
    """The decoder's input. mBART has no start token: it moves the language token to the front."""
    start = getattr(config, "decoder_start_token_id", None)
    return np.array([target[-1] if start is None else start, *target[:-1]], np.int32)
