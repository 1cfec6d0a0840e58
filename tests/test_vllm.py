"""Real vLLM, one Ray actor for each rank, against transformers."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.bloom import modeling_bloom

from ray_smooth import SmoothQuantConfig, load_stats, smooth
from ray_smooth.plan.site import APPLIERS
from ray_smooth.stats.rows import RowReader
from tests import command, stages, tiny
from tests.faults import kill, repeated, sabotage
from tests.serving import serve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

# Sequences of many lengths, several to a step.
SETTINGS = {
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


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.matrix), 2, 4])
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


@pytest.mark.parametrize(
    ("name", "ignore"),
    [
        ("hy_v3", ["*.experts", "*.0.mlp"]),
        *(
            pytest.param(n, [], marks=pytest.mark.matrix)
            for n in ("hy_v3", "granitemoe", "mixtral", "qwen2_moe")
        ),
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
        ("qwen3_moe", 1),
        ("hy_v3", 2),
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


def test_vllm_reads_no_stray_weights(calibrated, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    shutil.copy(checkpoint(seed=1) / "model.safetensors", source / "model_old.safetensors")
    found = calibrate(source, tmp_path / "out", "vllm")
    assert_same_statistics(load_stats(found), load_stats(calibrated("transformers")))


def test_a_rank_killed_in_mid_run_changes_no_byte(calibrated, checkpoint, tmp_path, monkeypatch):
    expected = calibrated("vllm", 2)
    taken = sabotage(monkeypatch, {"calibrate chunk 2": kill("Collector")})
    settings = {"engine.tensor_parallel_size": 2, "engine.replicas": 1}
    found = calibrate(checkpoint(), tmp_path, "vllm", **settings)
    assert repeated(taken) == ["calibrate chunk 2"]
    assert command.contents(found / "stats") == command.contents(expected / "stats")


SERVED = [name for name, family in tiny.FAMILIES.items() if "encoder_layers" not in family.config]


@pytest.mark.matrix
@pytest.mark.parametrize("name", SERVED)
def test_every_family_matches_transformers(name, checkpoint, tmp_path, monkeypatch):
    # vLLM gives BLOOM the exact GELU, and transformers its tanh approximation, up to 5e-4 away.
    monkeypatch.setattr(modeling_bloom.BloomGelu, "forward", staticmethod(torch.nn.functional.gelu))
    small = {key: stages.SMALL[key] for key in ("data.samples", "data.length")}
    plain = small | {"calibrate.percentile": None, "engine.tensor_parallel_size": 2}
    found = load_stats(calibrate(checkpoint(name), tmp_path, "vllm", **plain))
    assert_same_statistics(
        found, stages.calibrate(stages.plan(checkpoint(name)), tmp_path / "oracle")
    )
