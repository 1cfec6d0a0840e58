"""The text of one run, as corpora for one model: to calibrate on, and held out from that."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ray_smooth.corpus.chunks import Corpus, excerpt, make_chunks
from ray_smooth.corpus.encode import Encoder, Example
from ray_smooth.corpus.sample import sample
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Data, Settings

SHIPPED = Path(__file__).with_name("sample.jsonl")
SHIPPED_HELD_OUT = Path(__file__).with_name("held_out.jsonl")

_CHECK_TOKENS, _CHECK_LENGTH = 256, 128


class Texts:
    """Reads a run's calibration and held-out text. Sequences are cut to length, never padded.

    `config` is the language model's.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Callable[[], Any],
        config: Any,
        calibrates: bool = True,
        evaluates: bool = False,
    ) -> None:
        self._settings, self._tokenizer, self._config = settings, tokenizer, config
        self._notes: list[str] = []
        self.calibration = self.held_out = None
        data, evaluate = settings.data, settings.evaluate
        used: list[Example] = []
        spare: list[Example] = []
        if calibrates:
            if data.path is None:
                self._notes.append(
                    "Calibrating on the small shipped corpus. Set data.path to text like your own."
                )
                data = data.model_copy(update={"path": str(SHIPPED), "column": None})
            wanted = evaluate.samples if evaluates and not evaluate.path else 0
            used, spare = self._sample("data.path", data, wanted)
            self.calibration = self._corpus(used, str(data.path))
        if evaluates:
            self.held_out = self._held_out(used, spare)

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes))

    def for_check(self) -> Corpus:
        """A little text for the whole-model check: the run's own, or else the shipped one."""
        if own := self.held_out or self.calibration:
            return excerpt(own, _CHECK_TOKENS, _CHECK_LENGTH)
        shipped = {"path": str(SHIPPED_HELD_OUT), "column": None, "samples": 4}
        data = self._settings.data.model_copy(update=shipped | {"length": _CHECK_LENGTH})
        notes = list(self._notes)
        try:
            text = self._corpus(self._sample("data.path", data, 0)[0], "the shipped held-out text")
        except SmoothError as error:  # the model may have come with token ids alone
            notes.append(f"The whole-model check runs on random tokens. {error}")
            length = min(_CHECK_LENGTH, self._longest or _CHECK_LENGTH)
            ids = np.random.default_rng(0).integers(self._config.vocab_size, size=(2, length))
            text = self._corpus([(row, None) for row in ids.tolist()], "random tokens")
        self._notes = notes  # how a shipped text is read is no news to the user
        return excerpt(text, _CHECK_TOKENS, _CHECK_LENGTH)

    @property
    def _longest(self) -> int | None:
        return getattr(self._config, "max_position_embeddings", None)

    def _held_out(self, used: Sequence[Example], spare: Sequence[Example]) -> Corpus:
        data, evaluate = self._settings.data, self._settings.evaluate
        length = min(data.length, evaluate.length) - 1  # an end token may follow a cut
        seen = {tuple(source[:length]) for source, _ in used}

        def unseen(examples: Sequence[Example]) -> list[Example]:
            cut = [(s[: evaluate.length], t and t[: evaluate.length]) for s, t in examples]
            return [(s, t) for s, t in cut if len(t or s) > 1 and tuple(s[:length]) not in seen]

        if data.path and (examples := unseen(spare)):
            return self._corpus(examples, f"the rest of {data.path}")
        own = {"path": evaluate.path, "samples": evaluate.samples, "length": evaluate.length}
        if not evaluate.path:
            own |= {"path": str(SHIPPED_HELD_OUT), "column": None}
            if data.path and used:
                why = f"Within evaluate.length, the rest of {data.path} only repeats calibration"
                self._notes.append(
                    f"{why if spare else f'Calibration takes all of {data.path}'}, so evaluation "
                    "uses a shipped text. Set evaluate.path to text like your own."
                )
        # It may be calibration's own file, so enough is drawn to pass over what that took.
        drawn, more = self._sample("evaluate.path", data.model_copy(update=own), len(used))
        if not (examples := unseen(drawn + more)[: evaluate.samples]):
            raise SmoothError(f"{own['path']} holds no text that calibration does not use.")
        return self._corpus(examples, evaluate.path or "the shipped held-out text")

    def _sample(self, key: str, data: Data, spare: int) -> tuple[list[Example], list[Example]]:
        config = self._config
        length = min(data.length, self._longest or data.length)
        if length < data.length:
            self._notes.append(
                f"The model takes at most {length} tokens, so sequences are cut to that."
            )
        # vLLM makes room for one more token, and would then switch to LongRoPE's long factors.
        rope = getattr(config, "rope_parameters", None) or {}
        original = rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "longrope" and length == original:
            length -= 1
        encoder = Encoder(self._tokenizer, config, length, self._notes)
        return sample(key, data, spare, self._settings.seed, encoder, self._notes)

    def _corpus(self, examples: Sequence[Example], origin: str) -> Corpus:
        config, sources = self._config, [source for source, _ in examples]
        if max(map(len, sources), default=0) < 2 or not all(sources):
            raise SmoothError(f"{origin} holds too little text: no sequence of 2 tokens or more.")
        streams = {"source": sources}
        if config.is_encoder_decoder:
            if any(target is None for _, target in examples):
                self._notes.append('Where the data has no "target", the decoder reads the source.')
            streams["target"] = [_shift(target or source, config) for source, target in examples]
        highest = max(max(ids) for stream in streams.values() for ids in stream)
        if highest >= config.vocab_size:
            raise SmoothError(
                f"The tokenizer gave the id {highest}, and the model has {config.vocab_size} ids."
            )
        arrays = {name: [np.array(ids, np.int32) for ids in some] for name, some in streams.items()}
        return Corpus(make_chunks(arrays), origin)


def _shift(target: list[int], config: Any) -> list[int]:
    """The decoder's input. mBART has no start token: it moves the language token to the front."""
    start = getattr(config, "decoder_start_token_id", None)
    return [target[-1] if start is None else start, *target[:-1]]
