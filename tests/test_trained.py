"""Trained models from the hub, through the command line."""

import json

import pytest
import torch
import transformers

from ray_smooth.checkpoint.source import find_source
from tests import command, tiny

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The committee met on Friday and agreed to repair the old bridge before winter."


def fetched(name):
    source = find_source(name)
    source.fetch_weights()
    return source.folder


@torch.no_grad()
def divergence(original, smoothed):
    ids = transformers.AutoTokenizer.from_pretrained(smoothed)(
        PROMPT, return_tensors="pt"
    ).input_ids
    before, after = (
        tiny.load(folder)(ids).logits.log_softmax(-1) for folder in (original, smoothed)
    )
    return (before.exp() * (before - after)).sum(-1).mean()


@pytest.mark.parametrize(
    ("name", "sites", "limit", "settings"),
    [
        # bfloat16 weights are rounded once more, which float32 ones are not.
        (SMOL, 120, 1e-3, ["engine=vllm", "engine.tensor_parallel_size=3"]),
        ("distilbert/distilgpt2", 18, 1e-6, []),
        ("facebook/bart-large-cnn", 36, 1e-6, []),
    ],
)
def test_a_trained_model_keeps_its_predictions(name, sites, limit, settings, tmp_path):
    original = fetched(name)
    if "bart" in name:
        pairs = [
            {"source": PROMPT * 3, "target": "The bridge will be repaired."},
            {"source": "Rain fell all week.", "target": "It rained."},
        ]
        (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        settings = [f"data.path={tmp_path / 'pairs.jsonl'}"]

    done = command.succeed(
        f"model={name}", f"output_dir={tmp_path / 'out'}", "data.samples=8", *settings
    )

    counts = json.loads((tmp_path / "out/summary.json").read_text())["sites"]
    assert counts["smoothed"] + counts["unchanged"] == sites
    assert counts["smoothed"] > sites / 2
    assert done.stdout.strip().endswith(str(tmp_path / "out/model"))
    assert divergence(original, tmp_path / "out/model") < limit
