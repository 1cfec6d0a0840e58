"""The streamed model and the evaluation, against whole models that transformers runs."""

import numpy as np
import pytest
import torch

from benchmarks import divergence, exports
from ray_smooth import SmoothError
from ray_smooth.engines.transformers_engine import start
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.predictions import VARIANTS, is_worse
from ray_smooth.report.account import gain_line
from ray_smooth.smoothing.saved import SavedStats
from ray_smooth.streaming.model import StreamedModel
from tests import stages, tiny
from tests.device import DEVICE

HELD_OUT = {"evaluate.samples": 2, "evaluate.length": 96}


def held_out(job, stream="source"):
    ids = [ids for chunk in job.held_out.chunks for ids in chunk.streams[stream]]
    return torch.from_numpy(np.stack(ids)).long()


@pytest.mark.parametrize("name", tiny.FAMILIES)
@torch.no_grad()
def test_the_streamed_original_has_the_whole_models_perplexity(name, checkpoint, tmp_path):
    job = stages.plan(checkpoint(name), **HELD_OUT)
    stage = Evaluator(job.layered, job.held_out, recipes={})
    states = stage.run_original(DEVICE)
    found = stage.compare(dict.fromkeys(VARIANTS, states), None, False, DEVICE)["original"]

    model, inputs = tiny.load(checkpoint(name)), {"input_ids": held_out(job)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = held_out(job, "target")
    if name == "gemma2":
        model.set_attn_implementation("eager")  # the only one that caps the logits
    logits, ids = model(**inputs).logits, list(inputs.values())[-1]
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert found == {"kl": 0, "perplexity": pytest.approx(float(expected.exp()), 1e-5), "top1": 1}


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("llama", "int8_dynamic"),
        ("gpt2", "int8_dynamic"),
        ("llama", "int8_static"),
        ("granitemoe", "int8_dynamic"),
    ],
)
def test_the_figures_match_an_independent_simulation(
    name, quant, checkpoint, tmp_path, monkeypatch
):
    def rounded(x, top):  # with compressed-tensors' 256 levels, where the benchmark has 255
        return (x / (top / 127.5)).round().clamp(-128, 127) * (top / 127.5)

    for module in (divergence, exports):
        monkeypatch.setattr(module, "int8", rounded)
    job, _, _ = stages.smooth(
        checkpoint(name), tmp_path, quant=quant, **{"evaluate.samples": 4, "evaluate.length": 128}
    )
    found = stages.evaluate(job, tmp_path)

    seen = np.stack([ids for chunk in job.corpus.chunks for ids in chunk.streams["source"]])
    judge = divergence.Judge(
        checkpoint(name), torch.from_numpy(seen).long(), {"text": held_out(job)}
    )
    for variant, folder in (("quantized", checkpoint(name)), ("smoothed", tmp_path / "model")):
        assert found[variant]["kl"] == pytest.approx(judge(folder, "static" in quant)["text"], 0.05)
    assert 0.5 < found["quantized"]["top1"] < 1


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "gemma2"])
def test_a_quantized_kv_cache_counts_in_the_evaluation(name, checkpoint, tmp_path):
    job, _, _ = stages.smooth(checkpoint(name), tmp_path, **HELD_OUT)
    cached = stages.plan(
        checkpoint(name),
        job.settings.smooth.model_copy(update={"skip_appliers": ("qk",)}),
        **HELD_OUT,
        **{"quant.kv_cache": "fp8"},
    )
    without, with_cache = (
        stages.evaluate(each, tmp_path)["smoothed"]["kl"] for each in (job, cached)
    )
    assert 1.2 * without < with_cache < 1000 * without


@pytest.mark.parametrize("name", ["llama", "hy_v3", "mbart", "llava", "bloom"])
def test_the_streaming_engine_holds_one_layer_and_gives_the_same_statistics(
    name, checkpoint, tmp_path, monkeypatch
):
    advance, held = StreamedModel.advance, set()

    def watched(self, *args):
        held.add(sum(not next(m.parameters()).is_meta for m in self.layers.values()))
        return advance(self, *args)

    monkeypatch.setattr(StreamedModel, "advance", watched)
    jobs = {
        way: stages.plan(
            checkpoint(name), **{"engine.stream": way == "streamed", "data.length": 600}
        )
        for way in ("whole", "streamed")
    }
    whole, streamed = (stages.calibrate(job, tmp_path / way) for way, job in jobs.items())

    assert held == {1}
    for tap in jobs["whole"].plan.taps:
        np.testing.assert_equal(vars(streamed[tap.name]), vars(whole[tap.name]))
        saved = (SavedStats.open(tmp_path / way / "stats") for way in jobs)
        rows = [vars(one.data(jobs["whole"].weights, {}).rows(tap, 99)) for one in saved]
        assert len(rows[0]["later_RC"])
        torch.testing.assert_close(*rows, rtol=0, atol=0)


def test_a_model_that_does_not_fit_the_memory_is_streamed(checkpoint, monkeypatch):
    spec = stages.plan(checkpoint()).engine()
    assert type(start(spec, torch.device("cpu"))).__name__ == "TransformersEngine"
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**6}))
    assert type(start(spec, torch.device("cpu"))).__name__ == "StreamingEngine"


def test_calibration_stops_after_the_last_observed_layer(checkpoint, tmp_path, monkeypatch):
    job, ran = stages.plan(checkpoint(), **{"smooth.observe_include": ["layers.0"]}), set()
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: ran.add(getattr(module, "layer_idx", None))
    ):
        stages.calibrate(job, tmp_path)
    assert ran == {None, 0}


@pytest.mark.parametrize(
    ("before", "after", "preset", "words"),
    [
        (0.02, 0.005, "int8_dynamic", "cut the KL divergence of int8 from 0.02 to 0.005 (4.0x"),
        (0.02, 0.019, "fp8_dynamic", "gained nothing that this text can show"),
        (0.02, 0.021, "int8_static", "gained nothing"),
        (0.02, 0.03, "fp8_static", "WORSE"),
    ],
)
def test_the_last_line_says_what_smoothing_gained(before, after, preset, words):
    quality = {"quantized": {"kl": before}, "smoothed": {"kl": after}, "tokens": 9}
    summary = {"quality": quality | {"worse": is_worse(quality)}}
    summary |= {"schemes": [{"types": [preset.partition("_")[0]]}], "paths": {"scales": ""}}
    assert words in gain_line(summary)


def test_what_cannot_be_evaluated_is_said_or_with_a_limit_refused(checkpoint):
    blind = {"quant": "int8_static", "calibrate.down": False, "evaluate.samples": 1}
    job = stages.plan(checkpoint(), **blind)
    assert job.held_out is None
    assert "no evaluation" in job.notes[0]
    with pytest.raises(SmoothError, match="max_kl cannot be checked"):
        stages.plan(checkpoint(), **blind, **{"evaluate.max_kl": 0.5})
