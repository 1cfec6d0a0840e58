"""Real vLLM, one Ray actor for each rank, against transformers."""

import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.bloom import modeling_bloom

from ray_smooth import SmoothQuantConfig, load_stats, smooth
from ray_smooth.plan.site import APPLIERS
from ray_smooth.stats.rows import RowReader
from tests import command, stages, tiny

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
    smooth(model, folder, settings=SETTINGS | {"engine": engine, "stage": "calibrate", **settings})
    return folder


def assert_close(found, expected, name):
    np.testing.assert_allclose(
        found, expected, rtol=1e-4, atol=1e-5 * np.abs(expected).max(), err_msg=name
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


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_statistics_and_rows_match_transformers(ranks, calibrated, checkpoint):
    found, expected = calibrated("vllm", ranks), calibrated("transformers")

    assert_same_statistics(load_stats(found), load_stats(expected))
    for tap in stages.plan(checkpoint()).plan.taps:
        for kind, value in vars(rows(expected, tap)).items():
            assert_close(getattr(rows(found, tap), kind), value.numpy(), tap.name)
    calibration = json.loads((found / "summary.json").read_text())["calibration"]
    assert calibration["engine"] == "vllm"
    assert calibration["messages"] == ranks * calibration["chunks"]


def test_two_replicas_give_the_same_statistics_as_one(calibrated):
    one, two = (load_stats(calibrated("vllm", 2, replicas)) for replicas in (1, 2))
    np.testing.assert_equal(
        {k: vars(v) for k, v in two.items()}, {k: vars(v) for k, v in one.items()}
    )


def test_the_scales_do_not_depend_on_the_tensor_parallel_size(calibrated, checkpoint, tmp_path):
    scales = []
    for ranks in (1, 4):
        smooth(
            checkpoint(),
            tmp_path / str(ranks),
            settings={"stats": calibrated("vllm", ranks), "stage": "search"},
        )
        scales.append(load_file(tmp_path / str(ranks) / "scales.safetensors"))
    torch.testing.assert_close(*scales, rtol=1e-4, atol=0)


SERVE = """
import json, pathlib, sys
from vllm import LLM, SamplingParams
model, ids, path = sys.argv[1:]
llm = LLM(model, dtype="float32", enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=2**24)
sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
(result,) = llm.generate({"prompt_token_ids": json.loads(ids)}, sampling)
found = [next(iter(step.values())).logprob for step in result.prompt_logprobs[1:]]
pathlib.Path(path).write_text(json.dumps(found))
"""


def test_vllm_serves_the_smoothed_model_as_transformers_runs_the_original(checkpoint, tmp_path):
    stages.smooth(checkpoint(), tmp_path, SmoothQuantConfig(only_appliers=APPLIERS, alpha=0.6))
    ids = tiny.token_ids(99)[0]
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    with command.guarded(
        **local, VLLM_ENABLE_V1_MULTIPROCESSING="0", TORCHDYNAMO_DISABLE="1"
    ) as environment:
        arguments = [tmp_path / "model", json.dumps(ids.tolist()), tmp_path / "served.json"]
        subprocess.run(
            [sys.executable, "-c", SERVE, *arguments], env=environment, check=True, timeout=600
        )

    expected = tiny.logits(tiny.load(checkpoint()))[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    served = torch.tensor(json.loads((tmp_path / "served.json").read_text()))
    torch.testing.assert_close(served, expected[:, 0], atol=1e-4, rtol=0)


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
