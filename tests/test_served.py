"""evaluate.served: the export in real vLLM, against the evaluation."""

import json

import numpy as np
import pytest
import torch

from benchmarks.shrunk import shrunk
from ray_smooth import SmoothError, smooth
from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.engines.server import Served
from ray_smooth.evaluation import answers
from ray_smooth.evaluation.agreement import compare
from tests import stages, tiny
from tests.faults import spoil_before_serving

SERVED = {"export": True, "evaluate.served": True, "evaluate.samples": 4, "evaluate.length": 128}


def noisy(seed, *parts):
    """Log-probabilities of 2,000 tokens, plus each (seed, size) of heavy-tailed noise."""
    draw = lambda seed: np.random.default_rng(seed).laplace(size=2000)  # noqa: E731
    return sum((size * draw([seed, own]) for own, size in parts), draw(0) - 5)


@pytest.mark.parametrize("seed", range(20))
def test_another_draw_of_the_same_noise_agrees_and_more_noise_does_not(seed):
    weights, own = (1, 0.05), (2, 0.03)
    evaluated = {"original": noisy(seed), "smoothed": noisy(seed, weights, (3, 0.1))}

    def failure(*export, original=own):
        served = {"original": noisy(seed, original), "smoothed": noisy(seed, own, *export)}
        return compare(evaluated, served, "bfloat16").failure() or ""

    assert not failure(weights, (4, 0.1))
    assert not failure(weights)  # a kernel that leaves the activations unrounded
    assert "from the original's" in failure(weights, (4, 0.17))
    assert "from the evaluation's" in failure((1, -0.06), (3, -0.12))
    assert "even for the original" in failure(weights, original=(2, 0.3))
    assert "from the original's" in failure((4, float("nan")))


class Transformers(stages.InProcess):
    """Stands in for the server. It runs the original for both, with `noise` on the export."""

    noise, answer = 0.0, (258,)

    def serve(self, engine, task):
        self.ran.append(task.name)
        model, (sequences, prompts, questions, stops), found = tiny.load(self.source), task.args, []
        for ids in (torch.tensor(ids).long() for ids, _ in sequences):
            found += (
                model(ids[None])
                .logits[0, :-1]
                .log_softmax(-1)
                .gather(1, ids[1:, None])[:, 0]
                .tolist()
            )
        noise = self.noise if engine.model != self.source else 0
        written = [self.answer if engine.model != self.source else stops] * len(questions)
        script = tiny.tokenizer()("<script>", add_special_tokens=False).input_ids
        return Served([value + noise for value in found], [script] * len(prompts), written)


def test_a_mismatch_is_the_servers_and_is_tried_again_and_a_match_is_saved(checkpoint, tmp_path):
    workers = Transformers()
    workers.source, workers.noise = checkpoint(), 0.5
    stages.run(checkpoint(), tmp_path, **SERVED | {"evaluate.served": False})
    with pytest.raises(SmoothError, match=r"The server does not compute what was evaluated"):
        stages.run(checkpoint(), tmp_path, workers=workers, **SERVED)
    assert (tmp_path / "quantized/config.json").exists()

    workers.noise = 0.0
    for ran in (["serve quantized", f"serve {checkpoint().name}"], []):
        workers.ran.clear()
        result = stages.run(checkpoint(), tmp_path, workers=workers, **SERVED)
        assert workers.ran == ran
    assert "Served:     vLLM agrees with the evaluation on 508 tokens" in str(result)
    assert result.summary["served"]["original_gap"] < 1e-5
    assert "the export loops in 0 and leaves 0 unended" in str(result)
    assert "log_probs" not in result.summary["quality"]
    assert "generations" not in (tmp_path / "report.html").read_text() + str(result.summary)
    stages.run(checkpoint(), tmp_path, workers=workers, **SERVED, **{"evaluate.quote": True})
    page = (tmp_path / "report.html").read_text()
    assert (page.count("<td>&lt;script&gt;</td>"), "<script>" in page) == (6, False)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ([1, 2, 3] * 99, "24 of the export's 24 long answers loop"),
        (range(250), "never end, against 0"),
    ],
)
def test_an_export_that_agrees_on_given_text_is_failed_by_its_answers(
    answer, message, checkpoint, tmp_path
):
    workers = Transformers()
    workers.source, workers.answer = checkpoint(), list(answer)
    for _ in range(2):
        with pytest.raises(SmoothError, match=message):
            stages.run(checkpoint(), tmp_path, workers=workers, **SERVED)
    assert workers.ran.count("serve quantized") == 1


def test_chance_alone_seldom_fails_an_export():
    lots = np.random.default_rng(0).random((2000, 2, answers.COUNT)).tolist()

    def share_failed(*rates):
        def faults(own, rate):
            return answers.Faults(*[[lot < rate for lot in own]] * 2)

        return np.mean([bool(answers.failure(*map(faults, pair, rates))) for pair in lots])

    assert share_failed(0.3, 0.3) < 0.01
    assert share_failed(0.1, 0.7) > 0.9


def test_a_chat_is_answered_from_its_last_turn_and_other_text_from_its_start():
    text = Corpus(make_chunks({"source": [np.arange(100), np.arange(100)]}), "")
    masks = [np.isin(np.arange(100), [*range(5, 20), *range(60, 100)]), np.zeros(100, bool)]
    prompts = answers.long_prompts(text, masks, length=50, longest=100)
    assert [(len(one.ids), one.room) for one in prompts] == [(60, 40), (32, 50)] * 12
    assert len({one.seed for one in prompts}) == 24


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("llama", {"export": False}, "cannot go with export=false"),
        ("llama", {"evaluate.samples": 0}, "served needs an evaluation"),
        ("bart", {}, "encoder-decoder"),
    ],
)
def test_what_cannot_be_served_is_refused_before_any_work(name, settings, message, checkpoint):
    with pytest.raises(SmoothError, match=message):
        stages.plan(checkpoint(name), **SERVED | settings)


def run_on_ray(source, folder, **settings):
    """In FP8, since vLLM's int8 kernel is inexact on a CPU without VNNI."""
    usual = {"quant": "fp8_dynamic", "evaluate.answer_length": 32, "evaluate.quote": True}
    return smooth(source, folder, settings=stages.SMALL | SERVED | usual | settings)


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(("quant", "ranks"), [("fp8_dynamic", 2), ("nvfp4", 1)])
def test_real_vllm_agrees_with_a_right_export(quant, ranks, checkpoint, tmp_path):
    sized = {"engine": "vllm", "engine.tensor_parallel_size": ranks} if ranks > 1 else {}
    served = run_on_ray(checkpoint(), tmp_path, quant=quant, **sized).summary["served"]
    assert served["original_gap"] < 1e-4 < served["expected_loss"]
    assert served["served_loss"] == pytest.approx(served["expected_loss"], rel=0.3)

    ids = stages.plan(checkpoint(), **SERVED).held_out.chunks[0].streams["source"][0]
    prompt = torch.tensor(ids[: len(ids) // 2]).long()[None]
    new = tiny.load(checkpoint()).generate(prompt, max_new_tokens=32, do_sample=False)
    expected = tiny.tokenizer().decode(new[0, prompt.shape[1] :])
    assert served["generations"][0]["original"] == expected


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.usefixtures("cluster")
def test_real_vllm_disagrees_with_an_export_whose_scales_were_spoilt(
    checkpoint, tmp_path, monkeypatch
):
    spoil_before_serving(monkeypatch, "model.layers.0.mlp.down_proj.weight_scale", 1.5)
    with pytest.raises(SmoothError, match=r"The server does not compute.*from the original's"):
        run_on_ray(checkpoint(), tmp_path / "out")
    assert (
        json.loads((tmp_path / "out/served.json").read_text())["agreement"]["original_gap"] < 1e-4
    )


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.usefixtures("cluster")
def test_a_discovered_model_is_calibrated_and_served_by_vllm(tmp_path):
    source = tiny.save(shrunk("starcoder2"), tmp_path / "source")
    summary = run_on_ray(source, tmp_path / "out", engine="vllm").summary
    assert summary["calibration"]["engine"] == "vllm"
    assert summary["served"]["served_loss"] == pytest.approx(
        summary["served"]["expected_loss"], rel=0.3
    )
    assert 'vllm="derive"' in (tmp_path / "out/architecture.py").read_text()
