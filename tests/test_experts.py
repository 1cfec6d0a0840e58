"""Mixtures of experts, against transformers and arithmetic written out here."""

import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ray_smooth import GateError, SmoothError, SmoothQuantConfig, smooth_module
from ray_smooth.modeling.experts import activations, given_routing
from ray_smooth.plan import sizes
from ray_smooth.plan.site import Address, Experts, Layer, Tap
from ray_smooth.settings.schema import options
from ray_smooth.stats import experts
from ray_smooth.stats.experts import RoutedRows
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import RowReader
from ray_smooth.stats.store import read_manifest, save_stats
from ray_smooth.utils.records import read_record
from tests import stages, tiny
from tests.device import DEVICE
from tests.marks import in_ci
from tests.test_checkpoints import edit_json, edited
from tests.test_gate import convert, random_scale


def routed_through(model, ids):
    """The input and the choices of each layer's experts."""
    calls = {}
    hooks = [
        module.register_forward_pre_hook(lambda _, args, name=name: calls.__setitem__(name, args))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    with torch.no_grad(), ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__ == "Llama4TextMoe":
                stack.enter_context(given_routing(module))
        model(ids)
    for hook in hooks:
        hook.remove()
    assert calls
    return calls


@pytest.mark.parametrize("name", in_ci(tiny.MIXTURES[::3], tiny.MIXTURES))
def test_a_smoothed_model_chooses_the_same_experts(name, checkpoint, tmp_path):
    stages.smooth(checkpoint(name), tmp_path)
    before, after = (
        routed_through(tiny.load(folder), tiny.token_ids())
        for folder in (checkpoint(name), tmp_path / "model")
    )
    for layer, (x, chosen, _) in before.items():
        assert not torch.allclose(x, after[layer][0], rtol=0.01)  # the router's input is scaled
        assert len(chosen.unique()) > 2
        assert torch.equal(chosen.sort().values, after[layer][1].sort().values)


@torch.no_grad()
def test_each_experts_statistics_and_rows_are_those_of_its_own_tokens(checkpoint, tmp_path):
    job = stages.plan(checkpoint("hy_v3"), **{"data.samples": 1, "calibrate.expert_rows": 64})
    stats, model = stages.calibrate(job, tmp_path), tiny.load(checkpoint("hy_v3"))
    ids = torch.tensor(job.corpus.chunks[0].streams["source"][0])[None]
    x, chosen, _ = routed_through(model, ids)["model.layers.2.mlp.experts"]
    weights, taps = tiny.tensors(checkpoint("hy_v3")), {tap.name: tap for tap in job.plan.taps}

    for expert in range(6):
        name, mine = f"model.layers.2.mlp.experts.{expert}", (chosen == expert).any(1)
        gate, up = (x[mine] @ weights[f"{name}.{part}_proj.weight"].T for part in ("gate", "up"))
        hidden, found = torch.nn.functional.silu(gate) * up, stats[f"{name}.down_proj.input"]
        assert (found.tokens, found.sequences) == (mine.sum(), int(mine[0]))
        if found.tokens:
            np.testing.assert_allclose(found.absmax, hidden.abs().amax(0), rtol=1e-4)
            np.testing.assert_allclose(found.mean_square, hidden.square().mean(0), rtol=1e-4)
            rows = (
                RowReader(tmp_path / "stats", [0], 1)
                .read(taps[f"{name}.down_proj.input"], 1000)
                .later_RC
            )
            assert len(rows) == min(64, found.tokens - found.sequences)
            assert ((rows[:, None] - hidden).abs().amax(-1).amin(1) < 1e-4).all()
    assert stats["model.layers.2.mlp.shared_mlp.down_proj.input"].tokens == 128


def expert_taps(count):
    layer = Layer("l.0", "l", 0, (), Experts("l.0.experts", count, "", "", ""))
    tap = Tap("", "experts", layer, 4, (), None, "source", Address("", "experts"), None)
    return [replace(tap, name=f"e{number}", expert=number) for number in range(count)]


def record(taps, steps, sampling):
    lengths = [len(ids) for step in steps for ids, _, _ in step]
    recorder = Recorder(taps, 1, DEVICE, sampling, {"source": lengths})
    for step in steps:
        ids, chosen, hidden = (torch.cat(part).to(DEVICE) for part in zip(*step, strict=True))
        sizes = [len(sequence[0]) for sequence in step]
        recorder.begin_batch(
            "source", ids, torch.cat([torch.arange(n) for n in sizes]).to(DEVICE), sizes
        )
        tokens = torch.arange(len(ids), device=DEVICE).repeat_interleave(2)
        recorder.feed_experts(
            taps[0].layer, RoutedRows(hidden.flatten(0, 1), chosen.flatten(), tokens)
        )
    return recorder.finish()


def sequence(seed, length, choices=(-1, 0, 1, 3)):
    random = torch.Generator().manual_seed(seed)
    picks = torch.rand(length, len(choices), generator=random).argsort()[:, :2]
    ids = torch.randint(10**6, (length,), generator=random)
    return ids, torch.tensor(choices)[picks], torch.randn(length, 2, 4, generator=random)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.randoms(use_true_random=False))
def test_batching_changes_nothing_and_padding_counts_nowhere(lengths, chance):
    chunk, taps = [sequence(*pair) for pair in enumerate(lengths)], expert_taps(4)
    sampling = Sampling(2, 1, expert_rows=5)
    (one, rows), (other, other_rows) = (
        record(taps, steps, sampling)
        for steps in ([chunk], [[each] for each in chance.sample(chunk, len(chunk))])
    )

    np.testing.assert_allclose(other.vectors[4, 1], one.vectors[4, 1], rtol=1e-5)
    torch.testing.assert_close(vars(rows["l.0.experts"]), vars(other_rows["l.0.experts"]))
    chosen = torch.cat([each[1] for each in chunk])
    assert one.counts[4, 1][:, 0].tolist() == [(chosen == expert).sum() for expert in range(4)]
    assert not one.vectors[4, 1][:, 2].any()


def test_an_experts_average_skips_the_chunks_that_miss_it_and_is_never_clipped():
    taps, choices = expert_taps(3), [(0, 1), (0, 2), (0, 1), (0, 2)]
    chunks, totals = [sequence(n, 20, some) for n, some in enumerate(choices)], Totals(taps, 1, 0.9)
    for number, chunk in enumerate(chunks):
        totals.add(number, 0, record(taps, [[chunk]], Sampling(fraction=0.5))[0])

    first, second = (hidden[chosen == 2].abs().amax(0) for _, chosen, hidden in chunks[1::2])
    np.testing.assert_allclose(totals.result()["e2"].ema, 0.9 * first + 0.1 * second, rtol=1e-6)
    np.testing.assert_array_equal(totals.result()["e2"].clipped, torch.maximum(first, second))


def test_the_reduction_for_gpus_agrees_with_that_for_cpus():
    hidden, segments = torch.randn(50, 4), torch.tensor([0, 2, 5, 6, 2] * 10)  # 6 is padding
    ordered, order = segments.sort(stable=True)
    offsets = torch.searchsorted(ordered, torch.arange(7))
    found = experts.segmented(hidden.to(DEVICE), order.to(DEVICE), offsets.to(DEVICE))
    torch.testing.assert_close(found, experts.scattered(hidden, segments, 6), check_device=False)


def test_a_layer_takes_as_many_operations_for_192_experts_as_for_4_and_never_waits():
    class Count(TorchDispatchMode):
        operations = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.operations += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for taps in (expert_taps(4), expert_taps(192)):
        with FakeTensorMode():  # a fake tensor has no values, so reading one fails
            recorder = Recorder(taps, 1, torch.device("cpu"), Sampling(4, 4, expert_rows=8), {})
            whole = torch.empty(40, dtype=torch.long)
            recorder.begin_batch("source", whole[:20], whole[:20], [20])
            with Count() as count:
                for _ in range(2):
                    recorder.feed_experts(
                        taps[0].layer, RoutedRows(torch.empty(40, 4), whole, whole)
                    )
        counts.append(count.operations)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("fed", [False, True])
def test_experts_that_never_run_are_an_error(fed):
    taps = expert_taps(2)
    recorder = Recorder(taps, 1, torch.device("cpu"), Sampling(), {"source": [3]})
    recorder.begin_batch("source", torch.arange(3), torch.arange(3), [3])
    if fed:  # with nothing but padding
        recorder.feed_experts(
            taps[0].layer, RoutedRows(torch.ones(3, 4), -torch.ones(3), torch.arange(3))
        )
    with pytest.raises(SmoothError, match=r"l\.0\.experts never fired"):
        recorder.finish()


def shun(tensors):
    tensors["model.layers.1.mlp.expert_bias"][4] = -100


@pytest.mark.parametrize("quant", ["int8_dynamic", "fp8_static"])
@pytest.mark.parametrize("alpha", ["auto", 0.6])
def test_an_expert_that_no_token_reached_is_left_as_it_is(alpha, quant, checkpoint, tmp_path):
    source = edited(checkpoint("hy_v3"), tmp_path / "source", shun)
    config = SmoothQuantConfig(alpha=alpha, only_appliers=["down"])
    _, stats, scales = stages.smooth(source, tmp_path, config, quant=quant)

    assert stats["model.layers.1.mlp.experts.4.down_proj.input"].tokens == 0
    assert all(scale.isfinite().all() for scale in scales.values())
    changed = tiny.changed(tiny.tensors(source), tiny.tensors(tmp_path / "model"))
    assert {n.split(".")[5] for n in changed if ".1.mlp.experts" in n} == set("01235")


@pytest.mark.parametrize(
    "quant",
    in_ci(["int8_dynamic", "nvfp4"], [q for q in options("quant") if q != "int8_static"]),
)
def test_experts_too_large_to_share_a_batch_may_have_one_token_or_none(
    quant, checkpoint, tmp_path, monkeypatch
):
    settings = {"quant": quant, "quant.group_size": 32, "quant.rounding": "gptq", "export": True}
    settings |= {"data.samples": 1, "data.length": 3, "evaluate.samples": 0}
    _, stats, together = stages.smooth(checkpoint("qwen3_moe"), tmp_path / "together", **settings)
    assert {0, 1} <= {tap.tokens for tap in stats.values()}

    monkeypatch.setitem(sizes.SEARCHED_ELEMENTS, DEVICE.type, 1)
    monkeypatch.setitem(sizes.STACKED_VALUES, DEVICE.type, 1)
    _, _, alone = stages.smooth(checkpoint("qwen3_moe"), tmp_path / "alone", **settings)

    torch.testing.assert_close(alone, together, rtol=1e-4, atol=0)


def test_an_expert_with_few_tokens_takes_only_part_of_its_scales(checkpoint, tmp_path):
    config = SmoothQuantConfig(alpha=1.0, only_appliers=["down"])
    small = {"data.samples": 1, "data.length": 32}
    _, stats, scales = stages.smooth(checkpoint("qwen3_moe"), tmp_path, config, **small)

    tap = max(
        (stats[f"model.layers.0.mlp.experts.{e}.down_proj.input"] for e in range(6)),
        key=lambda t: t.tokens,
    )
    (site,) = (n.replace(".down_proj.input", ":down") for n in stats if stats[n] is tap)
    whole = (
        torch.from_numpy(tap.absmax)
        .clamp(min=0.01 * float(torch.from_numpy(tap.absmax).median()))
        .log()
    )
    torch.testing.assert_close(
        scales[site].log(), (whole - whole.mean()) * (tap.tokens / 256) ** 0.5
    )


@pytest.mark.parametrize("quant", ["fp8_static", "int8_static"])
def test_a_static_scheme_brings_a_layers_experts_to_one_range(quant, checkpoint, tmp_path):
    def enlarge(tensors):
        tensors["model.layers.0.mlp.experts.2.up_proj.weight"] *= 300
        tensors["model.layers.0.mlp.experts.2.down_proj.weight"] /= 300

    source = edited(checkpoint("qwen3_moe"), tmp_path / "source", enlarge)
    _, before, _ = stages.smooth(source, tmp_path, quant=quant)
    after = stages.calibrate(stages.plan(tmp_path / "model"), tmp_path / "again")

    taps = [f"model.layers.0.mlp.experts.{expert}.down_proj.input" for expert in range(6)]
    old, new = ([stats[tap].absmax.max() for tap in taps] for stats in (before, after))
    assert max(old) > 50 * np.median(old)
    assert max(new) == pytest.approx(np.median(old), rel=1e-3)
    assert all(
        top == pytest.approx(max(new), rel=1e-3)
        for tap, top in zip(taps, new, strict=True)
        if before[tap].tokens >= 256
    )


@pytest.mark.parametrize("pin", [{}, {"smooth.alpha": 1.0}, {"search": "fixed"}])
def test_a_site_that_loses_is_blamed_on_a_fixed_alpha_only_if_it_has_one(pin, checkpoint, tmp_path):
    result = stages.run(
        checkpoint("qwen3_moe"), tmp_path, quant="fp8_static", stage="search", **pin
    )
    winners = read_record(tmp_path / "search.json")["sites"].values()
    # Without a pin, these are experts that pay for sharing a range.
    losing = [w for w in winners if w["candidate"] == "alpha" and w["loss"] > w["unsmoothed_loss"]]
    assert losing
    assert result.summary["sites"]["worse"] == len(losing) * bool(pin)
    assert ("the fixed alpha makes" in str(result)) == bool(pin)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    narrow = {"hidden_size": 32, "moe_intermediate_size": 16, "expert_hidden_dim": 16}
    model = tiny.build("hy_v3", num_experts=192, num_hidden_layers=2, **narrow)
    return stages.plan(tiny.save(model.bfloat16(), tmp_path_factory.mktemp("wide")))


@pytest.mark.parametrize("group", [1 << 27, 1 << 16])
def test_one_wrong_expert_among_192_fails_the_gate(group, wide, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_smooth.plan.experts.GROUP_ELEMENTS", group)
    sites = {site.name.removeprefix("model.layers.1.mlp"): site for site in wide.sites}
    norm, down = sites[":ln_to_mlp"], sites[".experts.157:down"]
    one_channel = torch.ones(16).index_fill_(0, torch.tensor(5), 1.05)

    def without(module):
        return replace(norm, sinks=tuple(part for part in norm.sinks if module not in part.module))

    convert(wide, norm, random_scale(norm), tmp_path / "right")
    convert(wide, down, one_channel, tmp_path / "right")
    for site, scale, culprit in [
        (replace(down, sources=()), one_channel, r"experts\.157"),
        (without("experts.157.gate_proj"), random_scale(norm), r"experts\.157"),
        (without("router"), random_scale(norm), "router"),
    ]:
        with pytest.raises(GateError, match=rf"computes, by [^ ]+ at {culprit}\b"):
            convert(wide, site, scale, tmp_path / "wrong")


@pytest.mark.parametrize("name", ["granitemoe", "glm4_moe", "mixtral"])
def test_the_gate_takes_stacked_and_grouped_experts_a_few_at_a_time(
    name, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr("ray_smooth.plan.experts.GROUP_ELEMENTS", 1)
    job = stages.plan(checkpoint(name))
    site = job.sites[-2]
    convert(job, site, random_scale(site), tmp_path / "right")
    with pytest.raises(GateError, match=rf"at experts\.{site.expert}\b"):
        convert(job, replace(site, sources=()), random_scale(site), tmp_path / "wrong")


def test_a_forgotten_gate_of_the_shared_expert_fails(checkpoint, tmp_path):
    job = stages.plan(checkpoint("qwen2_moe"))
    site = next(site for site in job.sites if site.applier == "ln_to_mlp")
    sinks = tuple(part for part in site.sinks if "shared_expert_gate" not in part.module)
    with pytest.raises(GateError, match="shared_expert_gate"):
        convert(job, replace(site, sinks=sinks), random_scale(site), tmp_path / "model")


@pytest.mark.parametrize("name", ["mixtral", "hy_v3"])
def test_experts_saved_in_transformers_own_form_get_the_same_scales(name, checkpoint, tmp_path):
    source = tiny.save(tiny.build(name), tmp_path / "source", save_original_format=False)
    assert tiny.tensors(source)["model.layers.1.mlp.experts.down_proj"].dim() == 3
    _, _, stacked = stages.smooth(source, tmp_path / "stacked")
    _, _, apart = stages.smooth(checkpoint(name), tmp_path / "apart")

    assert len(stacked) == len(apart)
    tiny.assert_same_logits(tiny.load(tmp_path / "stacked/model"), tiny.logits(tiny.load(source)))
    down = [
        [scale for site, scale in scales.items() if "attn" in site] for scales in (stacked, apart)
    ]
    torch.testing.assert_close(*down)


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [("*.0.*.experts.3", [3]), ("*.0.*.experts.3.up_proj", [3]), ("*.0.*.input_linear", range(6))],
)
def test_a_pattern_names_an_expert_in_a_stacked_tensor(pattern, kept, checkpoint, tmp_path):
    config = SmoothQuantConfig(exclude=[pattern], alpha=0.5)
    stages.smooth(checkpoint("granitemoe"), tmp_path, config)
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    before, after = (tiny.tensors(f)[name] for f in (checkpoint("granitemoe"), tmp_path / "model"))
    assert [e for e in range(6) if torch.equal(before[e], after[e])] == list(kept)


def test_unobserved_experts_are_skipped_and_the_rest_keep_their_statistics(checkpoint, tmp_path):
    some = stages.plan(
        checkpoint("qwen3_moe"), SmoothQuantConfig(observe_exclude=["*.experts.[02].down_proj"])
    )
    found, every = (
        stages.calibrate(job, tmp_path) for job in (some, stages.plan(checkpoint("qwen3_moe")))
    )
    assert len(every) - len(found) == 4
    np.testing.assert_equal({n: vars(found[n]) for n in found}, {n: vars(every[n]) for n in found})
    none = stages.plan(checkpoint("qwen3_moe"), **{"calibrate.experts": False})
    assert sum("calibrate.experts is off" in site.reason for site in none.plan.skipped) == 12


def test_padding_reaches_no_expert_of_a_module_in_memory():
    ids, config = tiny.token_ids(0, (1, 40)), SmoothQuantConfig(alpha=0.8)
    padded = {
        "input_ids": torch.nn.functional.pad(ids, (0, 30), value=7),
        "attention_mask": torch.nn.functional.pad(torch.ones_like(ids), (0, 30)),
    }
    plain, found = (
        smooth_module(tiny.build("mixtral"), [batch], config) for batch in (ids, padded)
    )
    torch.testing.assert_close(found, plain, rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("hy_v3", {"first_k_dense_replace": 2}, "vLLM reads first_k_dense_replace=2"),
        ("hy_v3", {"expert_hidden_dim": 32}, "vLLM reads expert_hidden_dim=32"),
        ("hy_v3", {"qk_norm": False}, "vLLM reads qk_norm=False"),
        ("hy_v3", {"expert_hidden_dim": 32, "moe_intermediate_size": 32}, "64 inputs, not 32"),
        ("hy_v3", {"num_experts": 5}, "routes to 6 experts, not 5"),
        ("granitemoe", {"intermediate_size": 32}, r"input_linear.weight has the shape \(6, 128"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors_is_refused(
    name, changes, message, checkpoint, tmp_path
):
    edit_json(shutil.copytree(checkpoint(name), tmp_path / "m") / "config.json", **changes)
    with pytest.raises(SmoothError, match=message):
        stages.plan(tmp_path / "m")


def test_first_tokens_count_more_where_experts_give_them_a_spike(checkpoint, tmp_path):
    job = stages.plan(checkpoint("qwen3_moe"))
    stats = stages.calibrate(job, tmp_path)
    calm = stages.search(job, tmp_path)
    stats["model.layers.1.mlp.experts.0.down_proj.input"].absmax[3] = 1e5
    save_stats(tmp_path / "stats", stats, read_manifest(tmp_path / "stats").model_dump())
    spiking = stages.search(job, tmp_path)
    moved = [
        name for name in calm if "ln_to" in name and not calm[name].allclose(spiking[name], 0.01)
    ]
    assert moved == ["model.layers.1.mlp:ln_to_mlp"]


def test_the_size_of_v_does_not_decide_how_much_it_counts(checkpoint, tmp_path):
    def shrink(tensors):
        tensors["model.layers.0.self_attn.v_proj.weight"] /= 64
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 64

    sources = checkpoint("mixtral"), edited(checkpoint("mixtral"), tmp_path / "source", shrink)
    scales = [stages.smooth(s, tmp_path / str(n))[2] for n, s in enumerate(sources)]
    torch.testing.assert_close(*(each["model.layers.0.self_attn:ln_to_qkv"] for each in scales))


def test_more_experts_than_one_grouped_product_takes(monkeypatch):
    grouped = torch.nn.functional.grouped_mm

    def as_on_a_gpu(x, weights, offs):
        assert len(offs) < 1024
        return grouped(x, weights, offs=offs)

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", as_on_a_gpu)
    torch.manual_seed(0)
    x, weights = torch.randn(50, 16).to(DEVICE), torch.randn(2100, 8, 16).to(DEVICE)
    chosen = torch.randint(600, 2100, (50, 2)).to(DEVICE)  # none of the first quarter
    routed = activations(x, chosen, weights, None, lambda both: both)[0]
    expected = (weights[routed.experts_S] @ x[routed.tokens_S, :, None])[..., 0]
    torch.testing.assert_close(routed.hidden_SC, expected)
