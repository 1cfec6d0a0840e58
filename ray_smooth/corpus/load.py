"""Turns the calibration file into a corpus for one model."""

from pathlib import Path
from typing import Any

import numpy as np

from ray_smooth.config import Data
from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.corpus.records import is_json_lines, sample_records
from ray_smooth.corpus.windows import windows
from ray_smooth.errors import SmoothError
from ray_smooth.text import open_text

SHIPPED = Path(__file__).with_name("sample.jsonl")
_UNREAD = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst", ".zip")


def data_path(data: Data) -> Path:
    path = Path(data.path).expanduser() if data.path else SHIPPED
    if not path.is_file():
        raise SmoothError(f"data.path={data.path}: there is no such file.")
    if path.suffix.lower() in _UNREAD:
        raise SmoothError(f'data.path={data.path}: use plain text, or {{"text": ...}} JSON Lines.')
    return path


def load_corpus(data: Data, seed: int, tokenizer: Any, config: Any) -> Corpus:
    """`config` is the language model's. Sequences are cut to length and never padded."""
    path = data_path(data)
    notes = []
    if data.path is None:
        notes.append(
            "Calibrating on the small shipped corpus. Set data.path to text like your own."
        )
    length = min(data.length, getattr(config, "max_position_embeddings", None) or data.length)
    if length < data.length:
        notes.append(f"The model takes at most {length} tokens, so sequences are cut to that.")
    # vLLM makes room for one more token, and would then switch to LongRoPE's long factors.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and length == rope.get(
        "original_max_position_embeddings"
    ):
        length -= 1
    encoder = _Encoder(tokenizer, length)

    pairs: list[tuple[list[int], list[int] | None]] = []
    if is_json_lines(path):
        records, empty = sample_records(path, data.samples, seed)
        if empty:
            notes.append(f"Left out {empty} empty records of {path}.")
        for record in records:
            if record.target is not None and not config.is_encoder_decoder:
                raise SmoothError(f'{path} has "source" and "target", but this model needs "text".')
            target = None if record.target is None else encoder.sequence(record.target, target=True)
            pairs.append((encoder.sequence(record.text), target))
    elif _has_text(path):
        parts = windows(path, data.samples, encoder.room, encoder.plain)
        pairs = [(encoder.wrap(ids), None) for ids in parts if ids]
    if not any(len(source) > 1 for source, _ in pairs) or not all(source for source, _ in pairs):
        raise SmoothError(
            f"{path} holds too little text: it must give sequences of 2 tokens or more."
        )

    streams = {"source": [source for source, _ in pairs]}
    if config.is_encoder_decoder:
        if any(target is None for _, target in pairs):
            notes.append('Where the data has no "target", the decoder reads the source text.')
        if not getattr(tokenizer, "tgt_lang", True):
            notes.append("Targets get the source's language tag: the tokenizer has no tgt_lang.")
        streams["target"] = [_shift(target or source, config) for source, target in pairs]
    highest = max(max(ids) for stream in streams.values() for ids in stream)
    if highest >= config.vocab_size:
        raise SmoothError(
            f"The tokenizer gave the id {highest}, but the model has {config.vocab_size} tokens."
        )
    arrays = {name: [np.array(ids, np.int32) for ids in stream] for name, stream in streams.items()}
    return Corpus(make_chunks(arrays), tuple(notes))


class _Encoder:
    """Encodes text and puts the tokenizer's special tokens around it, each once."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._frames = {False: self._frame(tokenizer("a").input_ids)}
        # A translation model marks the target with its own language, once it is told which.
        knows = getattr(tokenizer, "tgt_lang", None)
        self._frames[True] = (
            self._frame(tokenizer(text_target="a").input_ids) if knows else self._frames[False]
        )
        self.room = length - sum(map(len, self._frames[False]))
        if self.room < 1:
            raise SmoothError(f"data.length={length} leaves no room beside the special tokens.")

    def plain(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def sequence(self, text: str, target: bool = False) -> list[int]:
        return self.wrap(self.plain(text), target)

    def wrap(self, ids: list[int], target: bool = False) -> list[int]:
        before, after = self._frames[target]
        if ids[: len(before)] == before:
            ids = ids[len(before) :]
        return before + ids[: self._length - len(before) - len(after)] + after

    def _frame(self, wrapped: list[int]) -> tuple[list[int], list[int]]:
        inner = self.plain("a")
        start = next((i for i in range(len(wrapped)) if wrapped[i : i + len(inner)] == inner), 0)
        return wrapped[:start], wrapped[start + len(inner) :]


def _has_text(path: Path) -> bool:
    with open_text(path) as file:
        return any(block.strip() for block in iter(lambda: file.read(4096), ""))


def _shift(target: list[int], config: Any) -> list[int]:
    """The decoder's input. mBART has no start token: it moves the language token to the front."""
    start = getattr(config, "decoder_start_token_id", None)
    return [target[-1] if start is None else start, *target[:-1]]
