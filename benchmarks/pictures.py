"""Calibrates SmolVLM with and without pictures, and runs both exports in transformers."""

import argparse
import json
import shutil
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, CompressedTensorsConfig

from ray_smooth import smooth
from ray_smooth.checkpoint.source import find_source

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = (
    "Describe this picture in detail.",
    "What can you see here? Give a long answer.",
    "Write a paragraph about what this shows, and about its colours.",
)


def with_one_tile(folder: Path) -> Path:
    """A copy of the model whose processor makes one tile of a picture, and not up to 17."""
    source = find_source(MODEL)
    source.fetch_weights()
    if not folder.exists():
        config = shutil.copytree(source.folder, folder) / "preprocessor_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"do_image_splitting": False})
        )
    return folder


def load(folder: Path, **options: Any) -> Any:
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **options)
    return model.requires_grad_(False)


def inputs(processor: Any, chat: dict[str, str], answered: bool) -> Any:
    asked = [{"type": "image"}, {"type": "text", "text": chat["prompt"]}]
    turns = [{"role": "user", "content": asked}]
    if answered:
        turns.append({"role": "assistant", "content": [{"type": "text", "text": chat["answer"]}]})
    text = processor.apply_chat_template(turns, add_generation_prompt=not answered)
    image = Image.open(chat["image"]).convert("RGB")
    return processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt")


def chats(model: Any, processor: Any, pictures: list[Path], file: Path) -> list[dict[str, str]]:
    """A question on each picture, with the model's own answer."""
    if not file.exists():
        found = [
            {"image": str(p.absolute()), "prompt": q} for p, q in zip(pictures, cycle(QUESTIONS))
        ]
        for chat in found:
            asked = inputs(processor, chat, answered=False)
            ids_T = model.generate(**asked, max_new_tokens=96)[0, asked.input_ids.shape[1] :]
            chat["answer"] = processor.decode(ids_T, skip_special_tokens=True).strip()
        file.write_text("".join(json.dumps(chat) + "\n" for chat in found))
    return [json.loads(line) for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder; every third one is held out")
    parser.add_argument("folder", type=Path, help="for the runs; finished ones are reused")
    args = parser.parse_args()

    source, every = with_one_tile(args.folder / "model"), sorted(args.pictures.glob("*.[pj][np]g"))
    original, processor = load(source), AutoProcessor.from_pretrained(source)
    calibration, test = args.folder / "calibration.jsonl", args.folder / "test.jsonl"
    chats(original, processor, [one for one in every if one not in every[2::3]], calibration)
    held_out = chats(original, processor, every[2::3], test)
    settings = {"engine": "transformers", "quant": "w4a16", "quant.group_size": 64}
    settings |= {"evaluate.path": test, "write_model": False}
    exports = {}
    for shown in (True, False):
        own = settings | {"data.pictures": shown}
        result = smooth(source, args.folder / f"pictures-{shown}", data=calibration, settings=own)
        quality = result.summary["quality"]
        reported = quality["smoothed"]["kl"], quality["assistant"]["smoothed"]["kl"]
        print(f"pictures={shown}: reports {reported[0]:.4f}, and {reported[1]:.4f} on the answers")
        assert result.quantized
        decoded = CompressedTensorsConfig(dequantize=True)
        exports[shown] = load(result.quantized, quantization_config=decoded).float()

    found: dict[bool, list[tuple[torch.Tensor, torch.Tensor]]] = {shown: [] for shown in exports}
    for chat in held_out:
        whole = inputs(processor, chat, answered=True)
        start = inputs(processor, chat, answered=False).input_ids.shape[1] - 1
        pieces_T = whole.input_ids[0] == original.config.image_token_id
        p_TV = original(**whole).logits[0].log_softmax(-1)
        for shown, export in exports.items():
            kl_T = (p_TV.exp() * (p_TV - export(**whole).logits[0].log_softmax(-1))).sum(-1)
            found[shown].append((kl_T[~(pieces_T | pieces_T.roll(-1))], kl_T[start:-2]))
    for shown, pairs in found.items():
        text, answers = (float(torch.cat(some).mean()) for some in zip(*pairs, strict=True))
        print(f"pictures={shown}: transformers gives {text:.4f}, and {answers:.4f} on the answers")


if __name__ == "__main__":
    main()
