"""The text of one run, as corpora for one model: to calibrate on, and held out from that."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ray_smooth.corpus.chunks import Corpus, excerpt, spread
from ray_smooth.corpus.clock import Clock
from ray_smooth.corpus.drawing import Drawing
from ray_smooth.corpus.encode import Example, Sight
from ray_smooth.corpus.held_out import CalibrationText, cut_to
from ray_smooth.corpus.prompts import Prompt, Written, completed, prompts_of
from ray_smooth.corpus.repeats import repeated_share
from ray_smooth.corpus.sample import Request
from ray_smooth.corpus.shipped import SHIPPED, SHIPPED_HELD_OUT
from ray_smooth.corpus.turns import assistant_tokens
from ray_smooth.errors import SmoothError
from ray_smooth.plan.configs import most_tokens
from ray_smooth.settings.schema import Settings
from ray_smooth.utils.notes import collecting, note

_SHIPPED_ORIGIN = "the shipped held-out text"
_OWN_ORIGIN, _PASSAGES_ORIGIN = "the model's own text", "the shipped passages"
_CHECK_TOKENS, _CHECK_LENGTH = 256, 128
_STORED_SAMPLES = 16  # held out with the statistics when evaluate.samples is 0
_TARGET_PARTS, _TARGET_SAMPLES = 3, 8  # a target takes three texts, of at least so many sequences
_SHOWN_TOKENS = 96
_MOSTLY = 0.5


@dataclass(frozen=True)
class Description:
    """What `stage=plan` says about the calibration text."""

    start: str  # of its first sequence
    cut: float  # the share of sequences that lack some of their record
    repeated: float  # the share of tokens that an earlier sequence has too
    to_write: int  # the sequences that the model is yet to write on
    with_pictures: int


class Texts:
    """Reads a run's calibration and held-out text. Sequences are cut to length, never padded.

    `config` is the language model's. `records` stand in for `data.path`. A run that does not
    calibrate may have the text that was `stored` with its statistics. `seen` is what to store.
    If the model `writes`, some sequences may be `prompts`, and stand-ins until it has.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Callable[[], Any],
        config: Any,
        calibrates: bool = True,
        evaluates: bool = False,
        records: Sequence[Any] | None = None,
        stored: CalibrationText | None = None,
        clock: Clock | None = None,
        sight: Sight | None = None,
        writes: bool = False,
    ) -> None:
        self.clock, asks = clock or Clock(), writes and settings.data.generate is True
        self._draw = Drawing(settings, tokenizer, config, self.clock, sight, asks)
        self._settings, self._tokenizer, self._config = settings, tokenizer, config
        self._samples = settings.evaluate.samples or _STORED_SAMPLES
        if settings.quant.chooses_bits:
            self._samples = _TARGET_PARTS * max(self._samples, _TARGET_SAMPLES)
        self._origin = "the given records" if records is not None else settings.data.path
        self.is_own = writes and calibrates and not self._origin  # whether the model writes it
        self._calibrates, self._evaluates = calibrates, evaluates
        self.seen = stored or CalibrationText([], settings.data.length)
        self.calibration: Corpus | None = None
        self.held_out: Corpus | None = None
        self.for_target: tuple[Corpus, Corpus] | None = None  # to rank on, and to choose on
        spare = self._calibrate(records) if calibrates else []
        examples: Sequence[Example] = []
        origin = _SHIPPED_ORIGIN
        if evaluates:
            examples, origin = self._from_stored() or self._hold_out(spare)
        elif calibrates:  # for a later run, which will meet any fault in evaluate.path itself
            with collecting(silent=True), suppress(SmoothError):
                examples, origin = self._hold_out(spare, shipped=False)
        self._take(self.seen.used, examples, origin)
        if asks and (calibrates or settings.evaluate.path) and not self.prompts:
            raise SmoothError(
                "data.generate=true has the model answer your prompts, but "
                f"{self._origin or origin} holds none that leaves room for an answer. Give prompts "
                "or chats, and a data.length that is longer than they are."
            )

    @property
    def prompts(self) -> list[Prompt]:
        """What the model is yet to write on."""
        seed = self._settings.seed
        used, held = prompts_of(self.seen.used, seed, False), prompts_of(self._held, seed, True)
        return [*used.values(), *held.values()]

    @property
    def needs_answers(self) -> bool:
        """Whether any prompt is the user's, so that no shipped passage can take its place."""
        asks = self._held_origin != _OWN_ORIGIN and any(one.room for one in self._held)
        return asks or (not self.is_own and any(one.room for one in self.seen.used))

    def with_written(self, written: Written) -> Self:
        """These texts, once the model has written on each of the `prompts`."""
        new, seed = copy.copy(self), self._settings.seed
        used = completed(self.seen.used, seed, False, written)
        new._take(used, completed(self._held, seed, True, written), self._held_origin)
        return new

    def without_writing(self, tokens: int) -> Self:
        """Shipped passages in place of the model's own text, so many `tokens` if they may be."""
        new, held, origin = copy.copy(self), self._held, self._held_origin
        if origin == _OWN_ORIGIN:
            held, origin = (
                self._draw.shipped(held_out=True).passages(self._samples),
                _PASSAGES_ORIGIN,
            )
        new.is_own, new._origin = False, _PASSAGES_ORIGIN
        new._take(self._draw.shipped().passages(self._settings.data.samples, tokens), held, origin)
        return new

    def without_generate(self) -> Corpus:
        """What a run with no data calibrates on with data.generate=false."""
        with collecting(silent=True):
            return self._draw.corpus(self._draw.sample(self._request(None))[0], str(SHIPPED))

    def _take(self, used: Sequence[Example], held: Sequence[Example], origin: str) -> None:
        self._held, self._held_origin = held, origin
        if self._calibrates:
            own = self._origin or (_OWN_ORIGIN if self.is_own else str(SHIPPED))
            self.calibration, self.seen = (
                self._draw.corpus(used, own),
                replace(self.seen, used=used),
            )
            if origin != _SHIPPED_ORIGIN:
                self.seen = replace(self.seen, held_out=held, origin=origin)
        if self._evaluates:
            self.held_out = self._draw.corpus(held, origin)
            if self._settings.quant.chooses_bits:
                self._split_for_target(held, origin)

    def decode(self, ids: list[int]) -> str:
        """The text of some tokens, or their ids if the model has come without a tokenizer."""
        try:
            return self._tokenizer().decode(ids)
        except SmoothError:
            return " ".join(map(str, ids))

    def answers(self) -> list[np.ndarray] | None:
        """Marks the assistant's tokens in each held-out sequence. None if there are no chats."""
        assert self.held_out
        try:
            tokenizer = self._tokenizer()
        except SmoothError:  # the model may have come with token ids alone
            return None
        masks = assistant_tokens(tokenizer, self._config, self.held_out.predicted)
        return masks if any(mask[1:].any() for mask in masks) else None

    def describe(self) -> Description:
        used = self.seen.used
        return Description(
            start=self.decode(used[0].unexpanded[:_SHOWN_TOKENS].tolist()),
            cut=float(np.mean([one.cut for one in used])),
            repeated=repeated_share(used),
            to_write=sum(one.room > 0 for one in used),
            with_pictures=sum(one.pictures is not None for one in used),
        )

    def for_check(self) -> Corpus:
        """Text for the whole-model check: the run's own, or the shipped one if that is too little.

        On a few tokens, two routings that rounding has tipped could fail a sound model.
        """
        for own in filter(None, (self.held_out, self.calibration)):
            if (text := excerpt(own, _CHECK_TOKENS, _CHECK_LENGTH)).tokens >= _CHECK_LENGTH:
                return text
        try:
            with collecting(silent=True):  # how a shipped text is read is no news to the user
                examples = self._draw.other_text(str(SHIPPED_HELD_OUT), 4, _CHECK_LENGTH)[0]
                text = self._draw.corpus(examples, _SHIPPED_ORIGIN)
        except SmoothError as error:  # the model may have come with token ids alone
            note(f"The whole-model check runs on random tokens. {error}")
            length = min(_CHECK_LENGTH, most_tokens(self._config))
            ids = np.random.default_rng(0).integers(self._config.vocab_size, size=(2, length))
            text = self._draw.corpus(
                [Example(row.astype(np.int32)) for row in ids], "random tokens"
            )
        return excerpt(text, _CHECK_TOKENS, _CHECK_LENGTH)

    def _calibrate(self, records: Sequence[Any] | None) -> list[Example]:
        """Draw the calibration text, and return the spare examples of its data."""
        data = self._settings.data
        if self.is_own:
            used, others = self._draw.shipped().to_calibrate(data.samples), list[Example]()
        else:
            if not self._origin:
                note(
                    "Calibrating on the small shipped corpus. Set data.path to text like your own."
                )
            used, others = self._draw.sample(self._request(records))
        self.seen = CalibrationText(used, self._draw.length(data.length))
        if (repeated := repeated_share(used)) > _MOSTLY:
            note(
                f"{repeated:.0%} of the calibration tokens repeat an earlier sequence, so "
                "they teach the scales little. Bring more varied data, or raise data.length."
            )
        return others

    def _request(self, records: Sequence[Any] | None) -> Request:
        settings, data = self._settings, self._settings.data
        if not self._origin:
            data = data.model_copy(update={"path": str(SHIPPED), "column": None})
        spare = self._samples if self._origin and not settings.evaluate.path else 0
        return Request("data", data, settings.seed, spare, records)

    def _split_for_target(self, examples: Sequence[Example], origin: str) -> None:
        wanted = _TARGET_PARTS * _TARGET_SAMPLES
        found = f"{self._settings.quant.chooses_bits} wants {wanted} held-out sequences, and "
        found += f"{origin} gives {len(examples)}. Set evaluate.path to more text like your own."
        if len(examples) < wanted // 2:
            raise SmoothError(found)
        if len(examples) < wanted:
            note(found)
        self.held_out, ranking, sizing = (
            self._draw.corpus(examples[first::_TARGET_PARTS], origin)
            for first in range(_TARGET_PARTS)
        )
        self.for_target = ranking, sizing

    def _from_stored(self) -> tuple[list[Example], str] | None:
        evaluate, stored = self._settings.evaluate, self.seen
        if evaluate.path or not stored.held_out:
            return None
        longest = max(len(one.source) for one in stored.held_out)
        if len(stored.held_out) < self._samples or longest < evaluate.length:
            note(
                f"The statistics came with {len(stored.held_out):,} held-out sequences of up to "
                f"{longest:,} tokens. For more, set evaluate.path. It may be the calibration's "
                "own data."
            )
        return cut_to(stored.held_out[: self._samples], evaluate.length), stored.origin

    def _hold_out(
        self, spare: Sequence[Example], shipped: bool = True
    ) -> tuple[list[Example], str]:
        """Examples that calibration has not seen, and their origin."""
        evaluate, used, unseen = self._settings.evaluate, self.seen.used, self.seen.unseen
        if self.is_own and not evaluate.path:
            return self._draw.shipped(held_out=True).to_evaluate(self._samples), _OWN_ORIGIN
        if examples := unseen(spare, evaluate.length, apart=True):
            if len(examples) < len(spare):
                note(
                    f"{len(spare) - len(examples):,} of {len(spare):,} sequences that were to be "
                    "held out repeat calibration or are too short, and are left out."
                )
            return examples, f"the rest of {self._origin}"
        if not evaluate.path and not shipped:
            return [], _SHIPPED_ORIGIN
        if not evaluate.path and self._origin and self._calibrates:
            why = f"Within evaluate.length, the rest of {self._origin} only repeats calibration"
            note(
                f"{why if spare else f'Calibration takes all of {self._origin}'}, so evaluation "
                "uses a shipped text. Set evaluate.path to text like your own."
            )
        path, count = evaluate.path or str(SHIPPED_HELD_OUT), self._samples
        # It may be calibration's own file, so enough is drawn to pass over what that took.
        drawn, more = self._draw.other_text(path, count, evaluate.length, spare=len(used))
        others = [one for one in more if not one.window]  # windows are drawn again below
        examples = unseen(drawn + others, evaluate.length)[:count]
        if len(examples) < min(count, len(drawn)) and drawn[0].window:
            # Windows that are spread evenly all start where calibration's do. Look between them.
            finer = self._draw.other_text(path, 2 * (len(used) + count) + 1, evaluate.length)[0]
            if len(found := unseen(finer, evaluate.length)) > len(examples):
                examples = [found[index] for index in spread(len(found), count)]
        if not examples:
            raise SmoothError(f"{path} holds no text that calibration does not use.")
        return examples, evaluate.path or _SHIPPED_ORIGIN
