"""Smooths a Llama with llm-compressor. accuracy.py runs this in an environment of its own."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

WITH_DOWN = [
    [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
    [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
    [["re:.*down_proj"], "re:.*up_proj"],
]


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    ids = request["input_ids"]
    dataset = Dataset.from_dict(
        {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
    )
    for run in request["runs"]:
        model = AutoModelForCausalLM.from_pretrained(request["model"], dtype="auto")
        mappings = WITH_DOWN if run["down"] else None
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(request["model"]),
            dataset=dataset,
            recipe=SmoothQuantModifier(smoothing_strength=run["alpha"], mappings=mappings),
            num_calibration_samples=len(ids),
            max_seq_length=len(ids[0]),
        )
        model.save_pretrained(run["folder"])


if __name__ == "__main__":
    main()
