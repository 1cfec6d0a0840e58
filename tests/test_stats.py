import json
import random
import resource
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers.models.qwen3.modeling_qwen3 import apply_rotary_pos_emb

from ray_smooth import SmoothError, load_stats
from ray_smooth.plan.site import Address, Layer, Tap
from ray_smooth.stats.merge import LATER_MAX, LATER_SQUARES, Totals
from ray_smooth.stats.recorder import NonFiniteActivation, Recorder, Sampling
from ray_smooth.stats.rows import RowReader, rows_file, save_rows
from ray_smooth.stats.store import save_stats
from tests import stages, tiny
from tests.device import DEVICE

TAP = Tap("x", "down", Layer("l.0", "l", 0, ()), 8, (), None, "source", Address("", "input"), None)
MANIFEST = {"inputs": {}, "weights": "", "engine": "", "tokens": 50, "taps": {"x": 8}, "ranks": 1}
MANIFEST |= {"row_chunks": [], "expert_rows": False}


def sequences(seed, lengths):
    """Token ids and their activations."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randint(0, 10**6, (n,), generator=generator), torch.randn(n, 8, generator=generator))
        for n in lengths
    ]


def record(steps, sampling, taps=(TAP,), ranks=1, columns=lambda tap: slice(None)):
    lengths = [len(ids) for step in steps for ids, _ in step]
    recorder = Recorder(taps, ranks, DEVICE, sampling, {"source": lengths})
    for step in steps:
        ids, x = (torch.cat(parts).to(DEVICE) for parts in zip(*step, strict=True))
        sizes = [len(part) for part, _ in step]
        recorder.begin_batch(
            "source", ids, torch.cat([torch.arange(n) for n in sizes]).to(DEVICE), sizes
        )
        for tap in taps:
            recorder.feed(tap, x[:, columns(tap)])
    return recorder.finish()


def merged(chunks, sampling):
    totals = Totals([TAP], 1, 0.9)
    for number, chunk in enumerate(chunks):
        totals.add(number, 0, record([[one] for one in chunk], sampling)[0])
    return totals.result()


@pytest.mark.parametrize(("fraction", "stride"), [(1.0, 1), (0.9, 1), (0.95, 3), (0.001, 2)])
def test_the_statistics_are_what_their_names_say(fraction, stride):
    chunks = [sequences(seed, [40, 1, 59]) for seed in range(3)]
    found = merged(chunks, Sampling(fraction=fraction, stride=stride))["x"]

    everything = np.concatenate([x for chunk in chunks for _, x in chunk])
    later = np.concatenate([x[1:] for chunk in chunks for _, x in chunk])
    tops = [
        np.quantile(
            np.abs(np.concatenate([x[::stride] for _, x in chunk])),
            fraction,
            0,
            method="inverted_cdf",
        )
        for chunk in chunks
    ]
    assert (found.tokens, found.sequences) == (300, 9)
    np.testing.assert_array_equal(found.absmax, np.abs(everything).max(0))
    np.testing.assert_array_equal(found.later_absmax, np.abs(later).max(0))
    np.testing.assert_array_equal(found.clipped, np.max(tops, 0))
    np.testing.assert_allclose(
        found.ema, 0.81 * tops[0] + 0.09 * tops[1] + 0.1 * tops[2], rtol=1e-6
    )
    np.testing.assert_allclose(found.mean_square, (everything**2).mean(0), rtol=1e-5)
    np.testing.assert_allclose(found.later_mean_square, (later**2).mean(0), rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_absmax_is_exact_over_thirty_decades(dtype):
    width, random = 50_000, torch.Generator().manual_seed(0)
    decades = 4 if dtype == torch.float16 else 15
    x = torch.randn(3, width, generator=random) * torch.logspace(-decades, decades, width)
    x = x.to(dtype)
    partial, _ = record([[(torch.arange(3), x)]], Sampling(), [replace(TAP, width=width)])
    np.testing.assert_array_equal(
        partial.vectors[width, 1][LATER_MAX, 0], x[1:].abs().amax(0).float()
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [2, 128, 129, 3000])
def test_squares_are_summed_in_float32_and_a_massive_first_token_stays_apart(dtype, tokens):
    x = (torch.randn(tokens, 8, generator=torch.Generator().manual_seed(0)) * 300).to(dtype)
    x[0] = 60_000
    given = x.clone()
    vectors = record([[(torch.arange(tokens), given)]], Sampling())[0].vectors[8, 1]

    np.testing.assert_allclose(vectors[LATER_SQUARES, 0], x[1:].double().square().sum(0), 1e-5)
    assert torch.equal(given, x)


def test_rows_are_as_readable_as_any_other_file(tmp_path):
    save_rows(tmp_path / rows_file(0, 0), record([sequences(0, [9])], Sampling(1, 4))[1])
    (tmp_path / "other").touch()
    (rows,) = (tmp_path / "rows").iterdir()
    assert rows.stat().st_mode == (tmp_path / "other").stat().st_mode


def test_rows_that_do_not_fit_on_the_disk_give_the_systems_error_and_no_file(tmp_path):
    samples = record([sequences(0, [99])], Sampling(1, 90))[1]
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save_rows(tmp_path / rows_file(0, 0), samples)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not list((tmp_path / "rows").iterdir())


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_nothing_depends_on_how_an_engine_batches(lengths, chance):
    chunk, sampling = sequences(0, lengths), Sampling(3, 20, fraction=0.8, stride=2)
    shuffled, cut = chance.sample(chunk, len(chunk)), chance.randrange(len(chunk))
    one, one_rows = record([chunk], sampling)
    other, other_rows = record(
        [step for step in (shuffled[:cut], shuffled[cut:]) if step], sampling
    )

    np.testing.assert_allclose(other.vectors[8, 1], one.vectors[8, 1], rtol=1e-5)
    torch.testing.assert_close(vars(other_rows["x"]), vars(one_rows["x"]), rtol=0, atol=0)
    for rows, part, limit in (
        (one_rows["x"].first_RC, slice(1), 3),
        (one_rows["x"].later_RC, slice(1, None), 20),
    ):
        real = {tuple(row) for _, x in chunk for row in x[part].tolist()}
        assert (
            len({tuple(row) for row in rows.tolist()} & real) == len(rows) == min(limit, len(real))
        )


def test_the_sample_follows_the_seed_and_takes_a_shared_prompt_in_proportion():
    chunk = sequences(0, [100] * 40)
    for ids, x in chunk:
        ids[:50], x[:, 0] = 7, torch.arange(100)
    samples = [record([chunk], Sampling(1, 400, seed))[1]["x"].later_RC for seed in (0, 1)]

    assert not torch.equal(*samples)
    assert 160 < (samples[0][:, 0] < 50).sum() < 240
    assert len(samples[0][:, 0].unique()) > 90


def test_ranks_merge_to_what_one_rank_sees_in_any_order_and_despite_repeats(tmp_path):
    taps = [TAP, replace(TAP, name="kv", shards=2), replace(TAP, name="norm", shards=1)]
    chunks, sampling = [sequences(seed, [20, 30]) for seed in range(3)], Sampling(2, 10)
    messages = []
    for number, chunk in enumerate(chunks):
        for rank in range(4):
            own = {
                "x": slice(2 * rank, 2 * rank + 2),
                "kv": slice(rank // 2 * 4, rank // 2 * 4 + 4),
                "norm": slice(8),
            }
            partial, rows = record([chunk], sampling, taps, 4, lambda tap, own=own: own[tap.name])
            assert set(partial.vectors) == {(2, 1), (4, 2), (8, 4)}
            messages.append((number, rank, partial))
            save_rows(tmp_path / rows_file(number, rank), rows)
    totals = Totals(taps, 4, 0.9)
    for message in random.Random(0).sample(messages * 2, 24):
        totals.add(*message)

    expected = merged(chunks, sampling)["x"]
    whole = [record([chunk], sampling)[1]["x"].later_RC for chunk in chunks]
    for tap in taps:
        for name, value in vars(expected).items():
            np.testing.assert_allclose(getattr(totals.result()[tap.name], name), value, rtol=1e-5)
        read = RowReader(tmp_path, [0, 1, 2], 4).read(tap, 7)
        assert torch.equal(read.later_RC, torch.stack(whole, 1).flatten(0, 1)[:7])


def test_hooks_never_wait_for_the_device():
    with FakeTensorMode():  # a fake tensor has no values, so reading one fails
        sampling = Sampling(4, 16, fraction=0.9, stride=2)
        recorder = Recorder([TAP], 1, torch.device("cpu"), sampling, {"source": [20] * 4})
        for _ in range(2):
            recorder.begin_batch(
                "source",
                torch.empty(40, dtype=torch.long),
                torch.empty(40, dtype=torch.long),
                [20, 20],
            )
            recorder.feed(TAP, torch.empty(40, 8, dtype=torch.bfloat16))
        with pytest.raises(RuntimeError):
            recorder.finish()


@pytest.mark.parametrize(
    ("steps", "message"), [(0, "never fired"), (1, "saw 5 tokens of a chunk of 10")]
)
def test_a_tap_that_misses_tokens_is_an_error(steps, message):
    recorder = Recorder([TAP], 1, torch.device("cpu"), Sampling(), {"source": [5, 5]})
    for _ in range(steps):
        recorder.begin_batch("source", torch.arange(5), torch.arange(5), [5])
        recorder.feed(TAP, torch.ones(5, 8))
    with pytest.raises(SmoothError, match=message):
        recorder.finish()


@torch.no_grad()
def test_each_tap_sees_the_activation_that_it_is_named_for(checkpoint, tmp_path):
    job = stages.plan(checkpoint("qwen3"), **{"data.samples": 1})
    stats = stages.calibrate(job, tmp_path)

    base = tiny.load(checkpoint("qwen3")).model
    layer, attention = base.layers[0], base.layers[0].self_attn
    x = base.embed_tokens(torch.tensor(job.corpus.chunks[0].streams["source"][0])[None])
    normed, heads = layer.input_layernorm(x), (1, 128, -1, 32)
    q, k = apply_rotary_pos_emb(
        attention.q_norm(attention.q_proj(normed).view(heads)).transpose(1, 2),
        attention.k_norm(attention.k_proj(normed).view(heads)).transpose(1, 2),
        *base.rotary_emb(x, torch.arange(128)[None]),
    )
    v = attention.v_proj(normed).view(heads).transpose(1, 2)
    mixed = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    q, k, v, mixed = (part.transpose(1, 2).flatten(2) for part in (q, k, v, mixed))
    second = layer.post_attention_layernorm(x + attention.o_proj(mixed))
    expected = {
        "self_attn.q_proj.input": normed,
        "self_attn.q": q,
        "self_attn.k": k,
        "self_attn.v": v,
        "self_attn.o_proj.input": mixed,
        "mlp.gate_proj.input": second,
        "mlp.down_proj.input": layer.mlp.act_fn(layer.mlp.gate_proj(second))
        * layer.mlp.up_proj(second),
    }
    assert len(stats) == 2 * len(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(
            stats[f"model.layers.0.{name}"].absmax, value[0].abs().amax(0), rtol=1e-4
        )


@pytest.fixture
def saved(tmp_path):
    chunk = sequences(0, [50])
    chunk[0][1][9, 6] = -900
    stats = merged([chunk], Sampling())
    save_stats(tmp_path / "stats", stats, {"chunks": 1} | MANIFEST)
    return stats


def test_statistics_read_back_whole_and_print_their_worst_outlier(saved, tmp_path):
    for path in (tmp_path, str(tmp_path / "stats")):
        np.testing.assert_equal(vars(load_stats(path)["x"]), vars(saved["x"]))
    assert str(load_stats(tmp_path)).splitlines()[2].split()[:3] == ["x", "6", "900"]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("manifest.json", json.dumps({"format_version": 99}), "format version 99.*Upgrade"),
        ("manifest.json", json.dumps({"format_version": 1}), "damaged"),
        ("manifest.json", "{", "not valid JSON"),
        ("channels.parquet", "PAR1", "damaged"),
    ],
)
def test_statistics_that_cannot_be_read_are_refused(file, content, message, saved, tmp_path):
    (tmp_path / "stats" / file).write_text(content)
    with pytest.raises(SmoothError, match=message):
        load_stats(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row", [0, 200])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_never_lost(dtype, row, value):
    ((ids, x),) = sequences(0, [300])
    x[row, 3] = value
    with pytest.raises(NonFiniteActivation):
        record([[(ids, x.to(dtype))]], Sampling())
