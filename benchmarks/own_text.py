"""Sets a run with no data beside one on the shipped corpus, on the model's answers and on prose."""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import SMOL
from benchmarks.divergence import Judge, windows
from ray_smooth import smooth
from ray_smooth.checkpoint.source import find_source

QUESTIONS = (  # none is among the shipped prompts
    "Why do cats purr?",
    "How is paper recycled?",
    "What should I know before I buy a used piano?",
    "Write a Python function that converts Roman numerals to integers.",
    "A recipe for 4 takes 300 g of flour. How much do 7 people need? Explain.",
    "Write a short story about a clock that runs backwards.",
    "What were the effects of the opening of the Suez Canal?",
    "Draft an email that asks my professor for one more week on an essay.",
    "What is the difference between a compiler and an interpreter?",
    "Give me tips for taking better notes in lectures.",
    "How do noise-cancelling headphones work?",
    "Explain what a derivative is to someone who knows only algebra.",
)


def answers(model: Path) -> tuple[list[Tensor], list[int]]:
    """Each chat, sampled as chat servers often do, and the position that predicts its answer."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    torch.manual_seed(1)
    writer = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ids_BT = writer.generate(
        **inputs, do_sample=True, temperature=0.7, top_p=0.9, max_new_tokens=192
    )
    lengths, start, found = inputs.attention_mask.sum(1).tolist(), inputs.input_ids.shape[1], []
    for ids_T, length in zip(ids_BT, lengths, strict=True):
        end = start + int((ids_T[start:] != tokenizer.eos_token_id).cumprod(0).sum())
        found.append(ids_T[start - length : end])
    return found, [length - 1 for length in lengths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs; finished ones are reused")
    parser.add_argument("tests", type=Path, nargs="+", help="plain texts to evaluate on")
    parser.add_argument("--model", default=SMOL)
    args = parser.parse_args()

    source = find_source(args.model)
    source.fetch_weights()
    settings = {"engine": "transformers", "quant": "w4a16", "quant.group_size": 64}
    settings |= {"data.samples": 32, "write_model": False}
    runs = {"shipped": {"data.generate": False}, "own": {}}
    results = {
        name: smooth(args.model, args.folder / name, settings=settings | own)
        for name, own in runs.items()
    }
    tokenizer, (chats, starts) = (
        AutoTokenizer.from_pretrained(source.folder),
        answers(source.folder),
    )
    texts = {path.name: windows(tokenizer, path, 8, 512) for path in args.tests}
    judges = (
        Judge(source.folder, torch.empty(0), {"answers": chats}, starts),
        Judge(source.folder, torch.empty(0), texts),
    )
    for name, result in results.items():
        assert result.quantized
        found = {"reported": result.summary["quality"]["smoothed"]["kl"]}
        for judge in judges:
            found |= judge(result.quantized, static=False)
        print(name, json.dumps({key: round(kl, 4) for key, kl in found.items()}), flush=True)


if __name__ == "__main__":
    main()
