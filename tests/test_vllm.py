"""Real vLLM, one Ray actor for each rank, against transformers."""

import functools
import json
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.bloom import modeling_bloom

from benchmarks.shrunk import shrunk
from ray_smooth import SmoothError, SmoothQuantConfig, load_stats, smooth
from ray_smooth.plan.families import built_in
from ray_smooth.plan.site import APPLIERS
from ray_smooth.stats.rows import RowReader
from ray_smooth.utils.patching import replaced
from tests import command, stages, tiny
from tests.faults import kill, repeated, sabotage
from tests.lasting import LastingRanks
from tests.serving import serve
from tests.test_checkpoints import edited
from tests.test_expert_forms import transpose_experts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

# Sequences of many lengths, several to a step.
SETTINGS = {
    "data.generate": False,
    "data.samples": 8,
    "data.length": 512,
    "calibrate.rows": 256,
    "calibrate.percentile": 99,
    "calibrate.percentile_stride": 2,
}


def calibrate(model, folder, engine, **settings):
    settings = SETTINGS | {"engine": engine, "stage": "calibrate", **settings}
    if engine == "transformers":
        stages.run(model, folder, **settings)
    else:
        smooth(model, folder, settings=settings)
    return folder


def assert_close(found, expected, name):
    np.testing.assert_allclose(
        found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(initial=0), err_msg=name
    )


def assert_same_statistics(found, expected):
    assert list(found) == list(expected)
    for tap in expected:
        for name, value in vars(expected[tap]).items():
            assert_close(getattr(found[tap], name), value, f"{tap} {name}")


@pytest.fixture(scope="module")
def calibrated(checkpoint, cluster, tmp_path_factory):
    @functools.cache
    def folder(engine, ranks=1, replicas=1):
        settings = {"engine.tensor_parallel_size": ranks, "engine.replicas": replicas}
        return calibrate(checkpoint(), tmp_path_factory.mktemp(engine), engine, **settings)

    return folder


def rows(folder, tap):
    manifest = json.loads((folder / "stats/manifest.json").read_text())
    return RowReader(folder / "stats", manifest["row_chunks"], manifest["ranks"]).read(tap, 256)


def assert_same_calibration(found, expected, model):
    assert_same_statistics(load_stats(found), load_stats(expected))
    for tap in stages.plan(model).plan.taps:
        for kind, value in vars(rows(expected, tap)).items():
            assert_close(getattr(rows(found, tap), kind), value.numpy(), tap.name)


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_statistics_and_rows_match_transformers(ranks, calibrated, checkpoint):
    found = calibrated("vllm", ranks)

    assert_same_calibration(found, calibrated("transformers"), checkpoint())
    calibration = json.loads((found / "summary.json").read_text())["calibration"]
    assert calibration["engine"] == "vllm"
    assert calibration["messages"] == ranks * calibration["chunks"]


@pytest.mark.matrix
def test_two_replicas_give_the_same_statistics_as_one(calibrated):
    one, two = (load_stats(calibrated("vllm", 2, replicas)) for replicas in (1, 2))
    np.testing.assert_equal(
        {k: vars(v) for k, v in two.items()}, {k: vars(v) for k, v in one.items()}
    )


@pytest.mark.matrix
def test_the_scales_do_not_depend_on_the_tensor_parallel_size(calibrated, checkpoint, tmp_path):
    scales = []
    for ranks in (2, 4):
        stats = calibrated("vllm", ranks)
        stages.run(checkpoint(), tmp_path / str(ranks), stats=stats, stage="search")
        scales.append(load_file(tmp_path / str(ranks) / "scales.safetensors"))
    torch.testing.assert_close(*scales, rtol=1e-4, atol=0)


def served_error(folder, original, **options):
    """How far vLLM's log-probabilities for `folder` are from transformers' for `original`."""
    ids = tiny.token_ids(99)
    expected = tiny.logits(tiny.load(original))[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])
    return (torch.tensor(serve(folder, ids.tolist(), **options)[0]) - expected[..., 0]).abs()


@pytest.mark.matrix
def test_vllm_serves_the_smoothed_model_as_transformers_runs_the_original(checkpoint, tmp_path):
    stages.smooth(checkpoint(), tmp_path, SmoothQuantConfig(only_appliers=APPLIERS, alpha=0.6))
    assert served_error(tmp_path / "model", checkpoint()).max() < 1e-4


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "ignore"),
    [
        ("hy_v3", ["*.experts", "*.0.mlp"]),
        *((name, []) for name in ("hy_v3", "granitemoe", "mixtral", "qwen2_moe")),
    ],
)
def test_vllm_serves_an_exported_mixture_with_its_ignore_list(name, ignore, checkpoint, tmp_path):
    source = checkpoint(name, "bfloat16")
    stages.smooth(source, tmp_path, export=True, **{"quant.ignore": ignore})
    error = served_error(tmp_path / "quantized", source, dtype="bfloat16", any_cpu=True)
    assert error.median() < 0.01  # another model's differ by 0.2


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("hy_v3", 2),
        pytest.param("qwen3_moe", 1, marks=pytest.mark.matrix),
        pytest.param("qwen3_moe", 2, marks=pytest.mark.matrix),
        pytest.param("hy_v3", 1, marks=pytest.mark.matrix),
    ],
)
def test_experts_statistics_and_rows_match_transformers(name, ranks, checkpoint, tmp_path):
    sized = {"engine.tensor_parallel_size": ranks}
    found = calibrate(checkpoint(name), tmp_path / "vllm", "vllm", **sized)
    assert_same_calibration(
        found, calibrate(checkpoint(name), tmp_path / "oracle", "transformers"), checkpoint(name)
    )
    assert sum(".experts." in tap for tap in load_stats(found)) == 12


@pytest.mark.matrix
def test_vllm_reads_no_stray_weights(calibrated, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    shutil.copy(checkpoint(seed=1) / "model.safetensors", source / "model_old.safetensors")
    found = calibrate(source, tmp_path / "out", "vllm")
    assert_same_statistics(load_stats(found), load_stats(calibrated("transformers")))


@pytest.mark.matrix
def test_a_rank_killed_in_mid_run_changes_no_byte(calibrated, checkpoint, tmp_path, monkeypatch):
    expected = calibrated("vllm", 2)
    taken = sabotage(monkeypatch, {"calibrate chunk 2": kill("Collector")})
    settings = {"engine.tensor_parallel_size": 2, "engine.replicas": 1}
    found = calibrate(checkpoint(), tmp_path, "vllm", **settings)
    assert repeated(taken) == ["calibrate chunk 2"]
    assert command.contents(found / "stats") == command.contents(expected / "stats")


DELTA_NETS = [name for name, family in tiny.FAMILIES.items() if "delta_out" in family.appliers]
SERVED = [
    name
    for name, family in tiny.FAMILIES.items()
    # vLLM's class for Kimi-K2.5 imports numba, which breaks the start of its CPU worker.
    if name not in (*DELTA_NETS, "minimax_m2", "kimi_k25", "nemotron_h", "nemotron_h-latent")
    and "index_qk" not in family.appliers
    and getattr(built_in().get(family.model_types[-1]), "vllm", {}) is not None
]


@pytest.fixture(scope="module")
def lasting(cluster):
    with closing(LastingRanks()) as workers:
        yield workers


@pytest.fixture
def on_both_engines(lasting, tmp_path):
    """A model's statistics from two ranks of vLLM, and from transformers."""

    def collect(source, **settings):
        options = {"engine": "vllm", "engine.tensor_parallel_size": 2, "stage": "calibrate"}
        stages.run(source, tmp_path / "vllm", workers=lasting, **options | settings)
        oracle = stages.calibrate(stages.plan(source), tmp_path / "oracle")
        return load_stats(tmp_path / "vllm"), oracle

    return collect


@pytest.mark.matrix
@pytest.mark.parametrize("name", SERVED)
def test_every_family_matches_transformers(
    name, checkpoint, on_both_engines, monkeypatch, tmp_path
):
    # vLLM gives BLOOM the exact GELU, and transformers its tanh approximation, up to 5e-4 away.
    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", staticmethod(torch.nn.functional.gelu))
    config = tiny.FAMILIES[name].config
    sizes = tiny.REAL_LATENT if "kv_lora_rank" in config.get("text_config", config) else {}
    source = checkpoint(name, **sizes)
    if name == "qwen3_vl_moe":  # vLLM takes its experts only as they ship
        source = edited(source, tmp_path / "shipped", transpose_experts)
    assert_same_statistics(*on_both_engines(source))


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_vllms_transformers_back_end_matches_transformers(name, checkpoint, on_both_engines):
    """vLLM 0.35 runs these families through it. Each of Phi-3's ranks sees all of some taps."""
    options = {"engine.vllm_args": {"model_impl": "transformers"}}
    assert_same_statistics(*on_both_engines(checkpoint(name), **options))


@pytest.mark.matrix
@pytest.mark.parametrize("model_type", ["starcoder2", "exaone4", "olmoe", "helium"])
def test_a_discovered_model_matches_transformers(model_type, on_both_engines, tmp_path):
    """The last one has no class of its own in vLLM."""
    source = tiny.save(shrunk(model_type), tmp_path / "source")
    assert stages.plan(source).discovered
    assert_same_statistics(*on_both_engines(source))


@pytest.mark.matrix
def test_a_derived_address_that_sees_another_activation_is_refused(lasting, tmp_path):
    source = tiny.save(shrunk("starcoder2"), tmp_path / "source")
    settings = {"engine": "vllm", "engine.tensor_parallel_size": 2, "stage": "calibrate"}
    collect = lasting.collect

    def with_a_wrong_guess(calibration):
        taps = [
            replace(tap, vllm=replace(tap.vllm, module="self_attn.qkv_proj"))
            if tap.name.endswith("1.mlp.c_fc.input")
            else tap
            for tap in calibration.engine.taps
        ]
        return collect(replace(calibration, engine=replace(calibration.engine, taps=tuple(taps))))

    with (
        replaced(lasting, "collect", with_a_wrong_guess),
        pytest.raises(SmoothError, match=r"other activations at model\.layers\.1\.mlp\.c_fc"),
    ):
        stages.run(source, tmp_path / "out", workers=lasting, **settings)
    assert not (tmp_path / "out/stats").exists()


def assert_alike(found, expected, limit):
    """Compares each channel's root mean square. A tipped token moves some of an expert's by far."""
    assert list(found) == list(expected)
    for tap, stats in expected.items():
        errors = np.abs(np.sqrt(found[tap].mean_square / stats.mean_square) - 1)
        assert (np.median(errors) if ".experts." in tap else errors.max()) < limit, tap


@pytest.mark.matrix
@pytest.mark.parametrize("name", DELTA_NETS)
def test_delta_nets_match_transformers(name, checkpoint, on_both_engines):
    """CPU vLLM runs them only in bfloat16, and with heads of the real size."""
    source = checkpoint(name, "bfloat16", linear_key_head_dim=128, linear_value_head_dim=128)
    assert_alike(*on_both_engines(source, **{"engine.dtype": "bfloat16"}), 0.03)


@pytest.mark.matrix
def test_latent_attention_matches_transformers_in_bfloat16(checkpoint, on_both_engines):
    """On a CPU with AMX, this dtype has a back end of its own, which needs wider heads."""
    source = checkpoint("deepseek_v3", "bfloat16", **tiny.REAL_LATENT, qk_nope_head_dim=128)
    assert_alike(*on_both_engines(source, **{"engine.dtype": "bfloat16"}), 0.03)


@pytest.mark.matrix
def test_nemotron_matches_transformers_without_its_experts(checkpoint, on_both_engines):
    """CPU vLLM has no kernel for experts without a gate."""
    source = checkpoint("nemotron_h", hybrid_override_pattern="M-*-")
    assert_same_statistics(*on_both_engines(source))


@pytest.mark.matrix
def test_minimax_has_every_tap_and_matches_transformers_before_its_first_router(
    checkpoint, on_both_engines
):
    """CPU vLLM lacks its sigmoid routing. transformers ignores the field that asks for softmax."""
    found, expected = on_both_engines(checkpoint("minimax_m2", scoring_func="softmax"))
    assert list(found) == list(expected)
    first = [tap for tap in expected if ".layers.0." in tap and ".experts." not in tap]
    assert len(first) == 6
    assert_same_statistics(*({tap: stats[tap] for tap in first} for stats in (found, expected)))


@pytest.mark.matrix
def test_vllm_calibrates_a_quantized_source_as_it_is_stored(checkpoint, on_both_engines, tmp_path):
    settings = {"export": True, "quant.ignore": ["*.experts"], "quant": "fp8_dynamic"}
    source = stages.run(checkpoint("qwen3_moe", "bfloat16"), tmp_path / "first", **settings)
    found = on_both_engines(source.quantized, **{"engine.dtype": "bfloat16"})
    assert_alike(*found, 0.1)  # vLLM also rounds the activations
