"""Trained models from the hub, through the command line."""

import json
import math
import re
import statistics

import pytest
import torch
import transformers
from safetensors.torch import load_file

from benchmarks.divergence import Judge
from ray_smooth import SmoothError, smooth
from ray_smooth.checkpoint.source import find_source
from tests import command, stages, tiny
from tests.faults import spoil_before_serving
from tests.serving import serve

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT = "The committee met on Friday and agreed to repair the old bridge before winter."
THREE_RANKS = ["engine=vllm", "engine.tensor_parallel_size=3"]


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


@torch.no_grad()
def test_the_readmes_first_command_ends_in_an_accurate_export_that_vllm_serves(tmp_path):
    original, readme = fetched(SMOL), (command.ROOT / "README.md").read_text()
    words = re.search(r"bin/ray-smooth (.*)", readme)[1].split()
    assert words[:2] == [f"model={SMOL}", "output_dir=out"]

    done = command.succeed(words[0], f"output_dir={tmp_path / 'out'}", *words[2:])

    assert done.stdout.splitlines()[-1] == f"Serve:      vllm serve {tmp_path}/out/quantized"
    quality = json.loads((tmp_path / "out/summary.json").read_text())["quality"]
    jobs = (
        stages.plan(original, stats=stats, **{"evaluate.samples": 16})
        for stats in (tmp_path / "out", None)
    )
    sequences, shipped = ([torch.tensor(ids).long() for ids in j.held_out.predicted] for j in jobs)
    judge = Judge(original, torch.empty(0), {"own": sequences, "shipped": shipped})
    found = judge(tmp_path / "out/quantized", False)
    assert found["own"] == pytest.approx(quality["smoothed"]["kl"], rel=0.1)
    assert found["own"] < 0.3 * quality["quantized"]["kl"]
    assert found["shipped"] < 0.007
    question = "What is the capital of France?"
    scores, answer = serve(
        tmp_path / "out/quantized", [ids.tolist() for ids in sequences], "bfloat16", question
    )
    served = math.exp(-statistics.fmean(score for some in scores for score in some))
    assert "Paris" in answer
    assert served == pytest.approx(quality["smoothed"]["perplexity"], rel=0.03)


@pytest.mark.parametrize(
    ("name", "sites", "limit", "settings"),
    [
        # bfloat16 weights are rounded once more, which float32 ones are not.
        pytest.param(SMOL, 120, 1e-3, THREE_RANKS, marks=pytest.mark.matrix),
        pytest.param("distilbert/distilgpt2", 18, 1e-6, [], marks=pytest.mark.matrix),
        pytest.param("facebook/bart-large-cnn", 36, 1e-6, [], marks=pytest.mark.matrix),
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
        f"model={name}",
        f"output_dir={tmp_path / 'out'}",
        "data.samples=8",
        "data.generate=false",
        "evaluate.samples=1",
        "export=false",
        *settings,
    )

    summary = json.loads((tmp_path / "out/summary.json").read_text())
    counts, check = summary["sites"], summary["whole_model"]
    assert 0 < check["error"] <= check["limit"] < 0.2
    assert counts["smoothed"] + counts["unchanged"] == sites
    assert counts["smoothed"] > sites / 2
    assert done.stdout.splitlines()[-2].endswith(str(tmp_path / "out/model"))
    assert done.stdout.splitlines()[-1].startswith("Quality: ")
    assert divergence(original, tmp_path / "out/model") < limit


@pytest.mark.matrix
def test_a_trained_mixture_passes_the_whole_model_check(tmp_path):
    small = {"data.samples": 4, "search.steps": 3, "stage": "convert"}
    check = stages.run(fetched(GRANITE), tmp_path, **small).summary["whole_model"]
    print(check)
    assert check["dtype"] == "bfloat16"
    assert 0 < check["error"] <= check["limit"] < 0.2
    assert 0 < check["tipped"] <= check["tipped_limit"]


@pytest.mark.matrix
def test_discovery_gives_a_trained_model_the_scales_of_its_family(tmp_path, monkeypatch):
    def scales(name):
        stages.run(fetched(SMOL), tmp_path / name, stage="search")
        return load_file(tmp_path / name / "scales.safetensors")

    declared = scales("declared")
    monkeypatch.setattr("ray_smooth.plan.families.built_in", dict)
    torch.testing.assert_close(scales("discovered"), declared, rtol=0, atol=0)
    assert (tmp_path / "discovered/architecture.py").exists()


@pytest.fixture(scope="module")
def calibrated(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    settings = {"engine": "transformers", "stage": "calibrate", "data.generate": False}
    smooth(fetched(SMOL), folder, settings=settings)
    return folder / "stats"


@pytest.mark.matrix
@pytest.mark.parametrize("quant", ["int8_dynamic", "int8_static", "fp8_dynamic"])
def test_vllm_serves_the_export_with_the_perplexity_of_the_evaluation(quant, calibrated, tmp_path):
    settings = {"stats": calibrated, "quant": quant, "export": True, "write_model": False}
    result = smooth(fetched(SMOL), tmp_path, settings=settings | {"search.steps": 3})
    text = stages.plan(fetched(SMOL), stats=calibrated, **{"evaluate.samples": 4}).held_out
    sequences = [ids.tolist() for chunk in text.chunks for ids in chunk.streams["source"]]

    scores, answer = serve(
        result.quantized, sequences, "bfloat16", "What is the capital of France?"
    )

    served = math.exp(-statistics.fmean(score for some in scores for score in some))
    print(f"{quant}: vLLM {served:.3f}, {result.summary['quality']}, {answer!r}")
    assert "Paris" in answer
    assert served == pytest.approx(result.summary["quality"]["smoothed"]["perplexity"], rel=0.02)


@pytest.mark.matrix
@torch.no_grad()
def test_vllm_serves_nvfp4_with_the_divergence_of_the_evaluation(calibrated, tmp_path):
    settings = {"stats": calibrated, "quant": "nvfp4", "export": True, "write_model": False}
    result = smooth(fetched(SMOL), tmp_path, settings=settings)
    text = stages.plan(fetched(SMOL), stats=calibrated, **{"evaluate.samples": 4}).held_out
    sequences = [ids.tolist() for chunk in text.chunks for ids in chunk.streams["source"]]

    serve(result.quantized, sequences, "float32", logits=tmp_path / "logits.pt")

    model = tiny.load(fetched(SMOL))
    logits = [model(torch.tensor([ids])).logits[0, :-1] for ids in sequences]
    expected, found = (
        x.log_softmax(-1) for x in (torch.cat(logits), torch.load(tmp_path / "logits.pt"))
    )
    served, quality = (
        (expected.exp() * (expected - found)).sum(-1).mean(),
        result.summary["quality"],
    )
    print(f"vLLM {served:.4f}, {quality}")
    assert float(served) == pytest.approx(quality["smoothed"]["kl"], rel=0.1)
    assert served < 0.6 * quality["quantized"]["kl"]


@pytest.mark.matrix
def test_an_export_with_spoilt_scales_is_caught_by_its_long_answers(tmp_path, monkeypatch):
    spoil_before_serving(monkeypatch, "model.layers.29.self_attn.o_proj.weight_scale", 64)
    settings = {"quant.rounding": "nearest", "export": True, "write_model": False}
    settings |= {"data.generate": "auto", "data.length": 96, "engine.dtype": "float32"}
    settings |= {"evaluate.samples": 8, "evaluate.length": 96}
    settings |= {"evaluate.served": True, "evaluate.answer_length": 96}
    with pytest.raises(SmoothError, match=r"\d+ of the export's 24 long answers loop, against"):
        smooth(fetched(SMOL), tmp_path / "out", settings=stages.SMALL | stages.QUICK | settings)
