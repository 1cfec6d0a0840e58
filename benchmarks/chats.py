"""Calibrates on chats that share a long system prompt, and judges the assistant's turns."""

import argparse
import inspect
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import SMOL
from benchmarks.divergence import Judge
from ray_smooth import smooth
from ray_smooth.actors.cluster import connect
from ray_smooth.checkpoint.source import find_source
from ray_smooth.corpus.chunks import spread
from ray_smooth.modeling.loading import quiet
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.settings.schema import compose

RULES = "You are the assistant of a reference library. Answer from what you know, or call a tool."
TOOLS = (json.dump, json.load, tempfile.mkstemp, argparse.ArgumentParser)
LENGTH, ROOM = 512, 2048

Chat = list[dict[str, str]]


def system_prompt(tokenizer: Any, tokens: int) -> str:
    tools = [{"name": tool.__name__, "description": inspect.getdoc(tool)} for tool in TOOLS]
    ids = tokenizer(f"{RULES}\n\n{json.dumps(tools, indent=1)}").input_ids
    assert len(ids) > tokens
    return tokenizer.decode(ids[:tokens])


def chats(path: Path, system: str, count: int) -> list[Chat]:
    """In each, the user gives the start of a paragraph and the assistant goes on."""
    paragraphs = [
        words for line in path.read_text().splitlines() if len(words := line.split()) > 150
    ]
    return [
        [
            {"role": "system", "content": system},
            {"role": "user", "content": f"Go on from here: {' '.join(words[:25])}"},
            {"role": "assistant", "content": " ".join(words[25:250])},
        ]
        for words in (paragraphs[index] for index in spread(len(paragraphs), count))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text with a paragraph on each line")
    parser.add_argument("test", type=Path, help="other such text")
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--prefix", type=int, default=800, help="tokens of the system prompt")
    parser.add_argument("--schemes", nargs="+", default=["int8_dynamic", "int8_static"])
    parser.add_argument("--chats", type=int, default=12, help="to judge on")
    args = parser.parse_args()

    source = find_source(args.model)
    source.fetch_weights()
    tokenizer = load_tokenizer(source)
    system = system_prompt(tokenizer, args.prefix)

    def ids(chat: Chat, **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(chat, return_dict=False, **options)

    used, tests = chats(args.calibration, system, 128), chats(args.test, system, args.chats)
    runs = {
        "default": (used, LENGTH),
        f"data.length={ROOM}": (used, ROOM),
        "cut at the end": ([{"input_ids": ids(chat)} for chat in used], LENGTH),
    }
    starts = [len(ids(chat[:-1], add_generation_prompt=True)) - 1 for chat in tests]
    texts = {"turns": [torch.tensor(ids(chat)) for chat in tests]}
    print(f"| calibration | tokens | {' | '.join(args.schemes)} |")
    with tempfile.TemporaryDirectory() as scratch, quiet(), connect(compose({}).cluster):
        judge = Judge(source.folder, torch.empty(0), texts, starts)
        for label, (data, length) in runs.items():
            cells = []
            for scheme in args.schemes:
                settings = {"engine": "transformers", "data.length": length, "quant": scheme}
                settings |= {"stage": "convert", "export": True, "write_model": False}
                settings |= {"quant.rounding": "nearest", "evaluate.samples": 0}
                result = smooth(
                    source.folder, scratch, data=data, settings=settings | {"overwrite": True}
                )
                assert result.quantized
                cells.append(f"{judge(result.quantized, static=False)['turns']:.4f}")
            tokens = result.summary["calibration"]["tokens"]
            print(f"| {label} | {tokens:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
