"""The backward walk: what it stores, against plain autograd, and what a job makes of it."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ray_smooth import SmoothError
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.gradients import text as texts
from ray_smooth.gradients.probes import Probe
from ray_smooth.gradients.sums import capped, costs
from ray_smooth.plan import experts
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.stats.gradients import Gradients
from ray_smooth.utils.devices import CPU
from tests import stages, tiny
from tests.command import assert_same_results, contents
from tests.marks import in_ci
from tests.test_four_bits import JUDGED, SETTINGS, divergence
from tests.test_reuse import redone

FOUR_BITS = SETTINGS | {"quant": "w4a16", "calibrate.gradients": None}
CALIBRATE = FOUR_BITS | {"stage": "calibrate", "data.samples": 4}
ATTENTION = "model.layers.0.self_attn"


def plain_gradients(source, job, modules):
    """Each module's inputs and the gradients at its outputs, for each sequence alone."""
    model, seen = tiny.load(source), {name: [] for name in modules}

    def keep(name, args, output):
        output.retain_grad()
        seen[name].append((args[0], output))

    for name in modules:
        module = model.get_submodule(name)
        module.register_forward_hook(lambda _, args, output, name=name: keep(name, args, output))
    for lane, padded in enumerate(texts.gradient_text(job.corpus)):
        draw = torch.Generator().manual_seed(lane)
        noise = torch.randn(tiny.VOCABULARY + padded.tokens, generator=draw)
        own = noise.unfold(0, tiny.VOCABULARY, 1)[:-1].split(list(map(len, padded.sequences)))
        for ids, n in zip(padded.sequences, own, strict=True):
            logits = model(torch.tensor(ids).long()[None]).logits[0]
            p = logits.detach().softmax(-1)
            logits.backward(p.sqrt() * n - p * (p.sqrt() * n).sum(-1, keepdim=True))
    return {
        name: [(x.detach().flatten(0, -2), y.grad.flatten(0, -2)) for x, y in pairs]
        for name, pairs in seen.items()
    }


def capped_covariance(g, later):
    cost = g.square().sum(1)
    g = g * (16 * cost[later].median() / cost).clamp(max=1).sqrt()[:, None]
    return g.T @ g


@pytest.fixture(scope="module")
def uneven_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.jsonl"
    lines = (json.dumps({"text": f"A word, and number {n}. " * n}) + "\n" for n in (3, 4, 5))
    path.write_text("".join(lines))
    return {"data.path": path}


def test_the_weights_and_g_are_those_of_plain_autograd(checkpoint, uneven_text, tmp_path):
    source, modules = checkpoint(), [f"{ATTENTION}.{name}_proj" for name in "qkv"]
    stages.run(source, tmp_path, **CALIBRATE | uneven_text)
    job = stages.plan(source, **CALIBRATE | uneven_text)
    (padded,) = texts.gradient_text(job.corpus)
    assert len(set(map(len, padded.sequences))) == 3

    seen = plain_gradients(source, job, modules)
    x = torch.cat([x for x, _ in seen[modules[0]]])
    g = torch.cat([torch.cat([g for _, g in seen[name]]) for name in modules], 1)
    later = torch.cat([torch.arange(len(ids)) > 0 for ids in padded.sequences])
    ratio = g.square().sum(1) / g[later].square().sum(1).mean()
    weight = ratio[later].clamp(max=30).sqrt()

    readers = [p for p in job.layout.projections if p.module in modules]
    stored = Gradients(tmp_path / "stats", True, CPU)
    tap = next(tap for tap in job.plan.taps if tap.name == readers[0].tap)
    rows = stored.rows(tap)
    found = rows.later_RC.T * rows.later_R @ rows.later_RC
    expected = x[later].T * (weight / weight.mean()) @ x[later]
    assert (found - expected).norm() < 0.005 * expected.norm()
    torch.testing.assert_close(rows.later_R.sort().values, (weight / weight.mean()).sort().values)
    torch.testing.assert_close(rows.first_R, (ratio[~later].mean() / weight.mean()).expand(3))
    expected = capped_covariance(g, later)
    assert (stored.covariance(readers, Folds()) - expected).norm() < 0.005 * expected.norm()
    matrix = torch.cat([tiny.load(source).get_submodule(name).weight.detach() for name in modules])
    expected = capped_covariance(g @ matrix, later).diagonal()
    torch.testing.assert_close(stored.input_costs(tap, Folds()), expected, rtol=1e-4, atol=0)


def test_g_follows_the_scales_that_are_folded_into_its_rows(checkpoint, uneven_text, tmp_path):
    source, modules = checkpoint(), [f"{ATTENTION}.{name}_proj" for name in "qkv"]
    settings = FOUR_BITS | uneven_text | {"search": "fixed"}
    smoothed, job = stages.run(source, tmp_path, **settings).model, stages.plan(source, **settings)
    (padded,) = texts.gradient_text(job.corpus)
    later = torch.cat([torch.arange(len(ids)) > 0 for ids in padded.sequences])

    def of_v(model):
        return torch.cat([g for _, g in plain_gradients(model, job, modules)[modules[2]]])

    readers = [p for p in job.layout.projections if p.module in modules]
    stored = Gradients(tmp_path / "stats", True, CPU)
    folds = SavedFolds.open(tmp_path / "scales.safetensors", job.sites).load()
    before, after = (stored.covariance(readers, one).diagonal()[-64:] for one in (Folds(), folds))
    expected = of_v(smoothed)[later].square().sum(0) / of_v(source)[later].square().sum(0)
    assert expected.max() > 2 * expected.min()
    torch.testing.assert_close(after / before, expected, rtol=0.01, atol=0)


def test_an_experts_rows_are_weighed_by_its_router(checkpoint, uneven_text, tmp_path):
    source, block, routings = checkpoint("qwen3_moe"), "model.layers.0.mlp.experts", []
    stages.run(source, tmp_path, **CALIBRATE | uneven_text)
    job = stages.plan(source, **CALIBRATE | uneven_text)
    pairs = plain_gradients(source, job, [block])[block]
    router = tiny.load(source).get_submodule("model.layers.0.mlp.gate")
    for x, g in pairs:
        _, weights, chosen = router(x[1:])
        routings.append(
            (weights.detach().square() * g[1:].square().sum(1, keepdim=True))[chosen == 2]
        )
    cost = torch.cat(routings)
    expected = (cost / cost.mean()).clamp(max=30).sqrt()

    tap = next(tap for tap in job.plan.taps if tap.expert == 2)
    found = Gradients(tmp_path / "stats", True, CPU).rows(tap).later_R
    assert len(found) > 5
    torch.testing.assert_close(found.sort().values, (expected / expected.mean()).sort().values)


def test_the_input_of_experts_is_weighed_by_the_gradient_that_comes_through_them(
    checkpoint, uneven_text, tmp_path
):
    """That at their output would miss an expert that makes much of a small error."""
    source, block = checkpoint("qwen3_moe"), "model.layers.0.mlp.experts"
    stages.run(source, tmp_path, **CALIBRATE | uneven_text)
    job, model, found = stages.plan(source, **CALIBRATE | uneven_text), tiny.load(source), []
    for x, g in plain_gradients(source, job, [block])[block]:
        _, weights, chosen = model.get_submodule("model.layers.0.mlp.gate")(x)
        y = model.get_submodule(block)(x.requires_grad_(), chosen, weights.detach())
        found += torch.autograd.grad(y, x, g)
    g, later = torch.cat(found), torch.cat([torch.arange(len(own)) > 0 for own in found])
    ratio = g.square().sum(1) / g[later].square().sum(1).mean()
    weight = ratio[later].clamp(max=30).sqrt()

    tap = next(tap for tap in job.plan.taps if tap.name == "model.layers.0.mlp.input")
    stored = Gradients(tmp_path / "stats", True, CPU)
    rows = stored.rows(tap)
    torch.testing.assert_close(rows.later_R.sort().values, (weight / weight.mean()).sort().values)
    torch.testing.assert_close(rows.first_R, (ratio[~later].mean() / weight.mean()).expand(3))
    costs = stored.input_costs(tap, Folds())
    torch.testing.assert_close(costs, capped_covariance(g, later).diagonal(), rtol=1e-4, atol=0)


def test_tokens_without_a_gradient_do_not_lower_the_cap():
    g = torch.cat([torch.zeros(9, 4), torch.ones(4, 4), torch.full((1, 4), 100.0)])

    found = capped(g.clone(), costs(g), torch.ones(14, dtype=torch.bool))

    torch.testing.assert_close(found, g.clamp(max=4))


def test_a_probe_gets_the_gradient_of_an_output_that_is_changed_in_place():
    linear, probe = torch.nn.Linear(4, 3), Probe()
    linear.register_forward_pre_hook(probe.before)
    linear.register_forward_hook(probe.after)

    linear(torch.ones(2, 5, 4)).mul_(3).sum().backward()

    assert torch.equal(probe.at_output, torch.full((10, 3), 3.0))


def test_a_few_experts_at_a_time_give_the_same_gradients(checkpoint, tmp_path, monkeypatch):
    stages.run(checkpoint("hy_v3"), tmp_path / "whole", **CALIBRATE)
    monkeypatch.setattr(experts, "WHOLE_ELEMENTS", 0)
    monkeypatch.setattr(experts, "GROUP_ELEMENTS", 1)
    stages.run(checkpoint("hy_v3"), tmp_path / "grouped", **CALIBRATE)
    whole, grouped = (
        load_file(tmp_path / run / "stats/gradients/layers.1.safetensors")
        for run in ("whole", "grouped")
    )
    assert whole.keys() == grouped.keys()
    for name, expected in whole.items():
        assert (grouped[name].float() - expected).norm() <= 0.01 * expected.float().norm(), name


def test_the_text_is_spread_over_the_corpus_and_little_of_it_is_padding():
    lengths = np.random.default_rng(0).integers(2, 6000, 300)
    every = [np.full(length, number) for number, length in enumerate(lengths)]
    batches = texts.gradient_text(Corpus(make_chunks({"source": every}), ""))
    numbers = [ids[0] for batch in batches for ids in batch.sequences]
    assert min(numbers) < 30 < 200 < max(numbers)
    assert 0.5 < sum(batch.tokens for batch in batches) / texts.TOKENS < 2
    for batch in batches:
        assert batch.inputs(CPU)["input_ids"].numel() <= min(2 * batch.tokens, texts.BATCH_TOKENS)


@pytest.mark.parametrize("kinds", [2, 4])
def test_kinds_of_text_that_take_turns_all_get_gradients(kinds):
    every = [np.full(512, number % kinds) for number in range(128)]
    batches = texts.gradient_text(Corpus(make_chunks({"source": every}), ""))
    counts = np.bincount([ids[0] for one in batches for ids in one.sequences], minlength=kinds)
    assert counts.sum() == 32
    assert counts.min() >= 16 / kinds


@pytest.mark.parametrize("place", ["model.layers.1", "model.layers.0, back"])
def test_a_walk_that_is_killed_goes_on_to_the_same_bytes(place, checkpoint, tmp_path):
    source = checkpoint("mixtral", num_hidden_layers=3)
    first, second = stages.Killed(f"weigh {place}"), stages.InProcess(2)
    with pytest.raises(KeyboardInterrupt):
        stages.run(source, tmp_path / "out", workers=first, **CALIBRATE)
    stages.run(source, tmp_path / "out", workers=second, **CALIBRATE)

    assert second.ran[0] == f"weigh {place}"
    assert len(set(first.ran + second.ran)) == len(first.ran + second.ran)
    stages.run(source, tmp_path / "undisturbed", **CALIBRATE)
    assert contents(tmp_path / "out/stats") == contents(tmp_path / "undisturbed/stats")


def test_statistics_bring_their_gradients_and_older_ones_are_kept(checkpoint, tmp_path):
    whole = stages.run(checkpoint(), tmp_path / "whole", **FOUR_BITS)
    again = stages.run(checkpoint(), tmp_path / "again", stats=tmp_path / "whole", **FOUR_BITS)
    assert not tiny.changed(tiny.tensors(again.quantized), tiny.tensors(whole.quantized))

    plain = stages.run(
        checkpoint(), tmp_path / "plain", **FOUR_BITS | {"calibrate.gradients": False}
    )
    assert contents(plain.quantized) != contents(whole.quantized)
    kept = stages.run(checkpoint(), tmp_path / "plain", **FOUR_BITS)
    assert redone(kept) == []
    assert "set calibrate.gradients=true and overwrite=true" in str(kept)
    for name, setting in (("plain", True), ("whole", False)):
        own = {"stats": tmp_path / name, "calibrate.gradients": setting, "stage": "search"}
        taken = stages.run(checkpoint(), tmp_path / f"from-{name}", **FOUR_BITS | own)
        assert f"calibrate.gradients={setting} has no effect" in str(taken)
    shutil.rmtree(tmp_path / "plain/stats")
    assert "round" not in redone(stages.run(checkpoint(), tmp_path / "plain", **FOUR_BITS))
    renewed = FOUR_BITS | {"calibrate.gradients": True, "overwrite": True}
    stages.run(checkpoint(), tmp_path / "plain", **renewed)
    assert_same_results(tmp_path / "plain", tmp_path / "whole")


def test_a_damaged_file_of_gradients_is_named(checkpoint, tmp_path):
    stages.run(checkpoint(), tmp_path, **CALIBRATE)
    path = tmp_path / "stats/gradients/layers.1.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(
        SmoothError, match=r"gradients/layers\.1\.safetensors is missing or damaged"
    ):
        stages.run(checkpoint(), tmp_path, **CALIBRATE | {"stage": "round"})


DECODERS = [name for name, family in tiny.FAMILIES.items() if "decoder_layers" not in family.config]


@pytest.mark.parametrize("name", in_ci(["gpt2", "deepseek_v3", "qwen3_next"], DECODERS))
def test_each_family_is_weighed_and_gains(name, checkpoint, tmp_path, monkeypatch):
    """Its text is more than the walk takes, so the sampled rows count too."""
    monkeypatch.setattr(texts, "TOKENS", 512)
    settings = JUDGED | FOUR_BITS | {"export": False, "write_model": False}
    result = stages.run(checkpoint(name), tmp_path, **settings)
    assert len(list((tmp_path / "stats/gradients").iterdir())) >= 2
    assert divergence(result) < 0.8 * divergence(result, "quantized")


def test_an_encoder_decoder_has_no_gradients(checkpoint):
    assert not stages.plan(checkpoint("mbart"), **FOUR_BITS).settings.calibrate.gradients
    with pytest.raises(SmoothError, match="needs a decoder"):
        stages.plan(checkpoint("mbart"), **FOUR_BITS | {"calibrate.gradients": True})
