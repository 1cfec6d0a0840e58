"""The whole job with the transformers engine: in this process, and on real Ray."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import ray
import torch
from filelock import FileLock
from safetensors.torch import load, save_file

from ray_smooth import GateError, SmoothError, SmoothQuantConfig, load_stats, smooth
from ray_smooth.actors.collector import RankInfo, rank_environments
from ray_smooth.plan.site import APPLIERS
from tests import stages, tiny
from tests.command import contents
from tests.test_checkpoints import edited

ALL = SmoothQuantConfig(only_appliers=APPLIERS)
SETTINGS = stages.SMALL | {"data.samples": 28}


def run(model, folder, config=ALL, **settings):
    return stages.run(model, folder, config, **SETTINGS | settings)


def run_on_ray(model, folder, config=ALL, **settings):
    return smooth(model, folder, config=config, settings=SETTINGS | settings)


def reused(result):
    return {stage: entry["reused"] for stage, entry in result.summary["stages"].items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny.build("qwen3", num_hidden_layers=6)
    return tiny.save(model, tmp_path_factory.mktemp("source"), max_shard_size="1MB")


@pytest.fixture(scope="module")
def finished(source, tmp_path_factory):
    return run(source, tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="module")
def on_ray(source, cluster, tmp_path_factory):
    return run_on_ray(source, tmp_path_factory.mktemp("on-ray"))


@pytest.fixture
def folder(finished, tmp_path):
    """A copy of the finished run."""
    return shutil.copytree(finished.model.parent, tmp_path / "out")


@pytest.mark.slow
def test_the_job_publishes_a_model_with_the_same_logits(source, on_ray):
    tiny.assert_same_logits(tiny.load(on_ray.model), tiny.logits(tiny.load(source)))
    assert len(tiny.changed(tiny.tensors(source), tiny.tensors(on_ray.model))) >= 6 * 9
    assert str(on_ray).endswith(f"vllm serve {on_ray.quantized}")
    assert ray.is_initialized()  # the caller's connection is left open


def test_the_job_records_what_it_did(finished):
    root = finished.model.parent
    summary, plan, search = (
        json.loads((root / f"{n}.json").read_text()) for n in ("summary", "plan", "search")
    )
    candidates = pq.read_table(root / "search.parquet").to_pylist()

    assert (
        summary["calibration"]["tokens"]
        == 28 * 128
        == load_stats(root)["model.layers.5.self_attn.k"].tokens
    )
    assert summary["calibration"]["reused"] is False
    assert all(
        summary["stages"][stage]["seconds"] > 0 for stage in ("calibrate", "search", "convert")
    )
    assert summary["gate"]["layers"] == 6
    assert 0 < summary["gate"]["worst_error"] < 1e-4
    assert [entry["site"] for entry in plan["applied"]] == list(search["sites"])
    for site, winner in search["sites"].items():
        own = [row for row in candidates if row["site"] == site]
        (chosen,) = (row for row in own if row["chosen"])
        assert own[0]["candidate"] == "none"
        assert winner["loss"] == chosen["loss"] == min(row["loss"] for row in own)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.matrix
def test_stage_by_stage_and_with_other_pools_gives_the_same_bytes(source, on_ray, tmp_path):
    first = run_on_ray(source, tmp_path, stage="calibrate", **{"engine.replicas": 2})
    assert (first.model, reused(first)) == (None, {"calibrate": False})
    second = run_on_ray(source, tmp_path, stage="round", **{"cluster.searchers": 1})
    assert second.model is None
    assert reused(second) == {"calibrate": True, "search": False, "round": False}
    (tmp_path / ".unverified/convert/model").mkdir(parents=True)  # as a kill would leave it
    third = run_on_ray(source, tmp_path, **{"cluster.converters": 1})

    assert reused(third) == {"calibrate": True, "search": True, "round": True, "convert": False}
    for part in ("stats/rows", "model", "quantized"):
        assert contents(tmp_path / part) == contents(on_ray.model.parent / part)
    assert pq.read_table(tmp_path / "stats/channels.parquet") == pq.read_table(
        on_ray.model.parent / "stats/channels.parquet"
    )


def test_a_finished_run_repeats_nothing_even_without_its_statistics(source, folder):
    assert run(source, folder).summary["calibration"]["reused"] is True
    shutil.rmtree(folder / "stats")
    assert all(reused(run(source, folder)).values())


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"smooth.alpha": 0.5}, "smooth"),
        ({"data.samples": 5}, "data"),
        ({"quant": "int8_static"}, "quant"),
    ],
)
def test_a_finished_model_of_other_settings_is_kept(changes, named, source, folder):
    before = contents(folder)
    with pytest.raises(SmoothError, match=rf"(?s)changed: {named}.*overwrite=true"):
        run(source, folder, **changes)
    run(source, folder, stage="plan", **changes)
    assert contents(folder) == before


def test_finished_statistics_of_other_data_are_kept(source, folder):
    shutil.rmtree(folder / "model")
    with pytest.raises(SmoothError, match=r"statistics of other settings \(changed: data\)"):
        run(source, folder, **{"data.samples": 5})


def test_overwrite_replaces_the_model_and_keeps_the_statistics(source, finished, folder):
    result = run(source, folder, overwrite=True, search="grid")
    assert reused(result) == {"calibrate": True, "search": False, "convert": False}
    assert tiny.changed(tiny.tensors(finished.model), tiny.tensors(result.model))


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("changes", [{"data.samples": 5}, {"smooth.alpha": 0.5}])
def test_an_overwrite_that_fails_loses_nothing(changes, source, folder):
    before = contents(folder)
    impossible = {"cluster.device": "cuda", "cluster.wait_seconds": 0.2}
    with pytest.raises(SmoothError, match="no room"):
        run_on_ray(source, folder, overwrite=True, **changes, **impossible)
    assert before.items() <= contents(folder).items()


def test_overwrite_calibrates_again_and_does_not_pass_the_old_model_off_as_new(source, folder):
    result = run(source, folder, overwrite=True, stage="calibrate", **{"data.samples": 5})
    assert load_stats(folder)["model.layers.0.self_attn.k"].sequences == 5
    assert result.model is None
    assert result.summary.keys().isdisjoint({"gate", "sites"})
    assert "earlier settings" in result.summary["notes"][-1]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_pool_shrinks_when_another_job_holds_a_core(source, folder):
    group = ray.util.placement_group([{"CPU": 1}])
    assert group.wait(30)
    try:
        result = run_on_ray(
            source,
            folder,
            overwrite=True,
            stage="search",
            search="fixed",
            **{"cluster.wait_seconds": 2},
        )
    finally:
        ray.util.remove_placement_group(group)
    assert result.summary["sites"]["smoothed"] == 30


def test_the_statistics_of_another_run_serve_a_copy_of_the_model(source, finished, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    result = run(
        copy,
        tmp_path / "out",
        stage="search",
        stats=finished.model.parent / "stats",
        **{"calibrate.percentile": 99},
    )
    assert result.summary["calibration"]["reused"] is True
    (note,) = result.summary["notes"]
    assert "calibrate.percentile=99.0 has no effect" in note
    assert (tmp_path / "out/scales.safetensors").read_bytes() == (
        finished.model.parent / "scales.safetensors"
    ).read_bytes()


def test_the_statistics_of_another_model_are_refused(finished, checkpoint, tmp_path):
    with pytest.raises(SmoothError, match="belongs to another model"):
        run(checkpoint("llama"), tmp_path, stats=finished.model.parent)


def test_two_runs_cannot_write_one_folder(source, folder):
    with FileLock(folder / ".lock"), pytest.raises(SmoothError, match="Another run"):
        run(source, folder)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.matrix
def test_the_reducer_gets_as_many_messages_for_20_layers_as_for_2(checkpoint, tmp_path):
    counts = []
    for depth in (2, 20):
        result = run_on_ray(
            checkpoint(num_hidden_layers=depth), tmp_path / str(depth), stage="calibrate"
        )
        assert len(load_stats(tmp_path / str(depth))) == 7 * depth
        counts.append(result.summary["calibration"]["messages"])
    assert counts == [result.summary["calibration"]["chunks"]] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_in_a_weight_is_named_and_nothing_is_published(dtype, checkpoint, tmp_path):
    name = "model.layers.0.self_attn.v_proj.weight"
    model = edited(
        checkpoint("llama", dtype), tmp_path / "m", lambda t: t[name][3, 4].fill_(torch.nan)
    )
    with pytest.raises(SmoothError, match=f"{name} holds a NaN"):
        run(model, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("config.json"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_wrong_channel_or_a_nan_in_the_scales_publishes_nothing(dtype, checkpoint, tmp_path):
    config = SmoothQuantConfig(only_appliers=["qk"], include=["layers.0"], alpha=0.5)
    run(checkpoint("llama", dtype), tmp_path, config, stage="search")
    scales = load((tmp_path / "scales.safetensors").read_bytes())
    # The channel no longer equals its RoPE partner, and then is no number at all.
    for factor, message in ((1.05, "computes"), (torch.nan, "holds a NaN")):
        scales["model.layers.0.self_attn:qk"][3] *= factor
        save_file(scales, tmp_path / "scales.safetensors", {"format_version": "1"})
        with pytest.raises(GateError, match=message):
            run(checkpoint("llama", dtype), tmp_path, config)
        assert not list(tmp_path.rglob("model*"))


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_request_that_cannot_be_placed_says_what_is_missing(source, tmp_path):
    with pytest.raises(SmoothError, match=r"no room within 0\.5 s for replica 0\. Missing: 1 GPU"):
        run_on_ray(source, tmp_path, **{"cluster.device": "cuda", "cluster.wait_seconds": 0.5})


def test_ranks_follow_the_nodes_and_name_their_own_devices():
    infos = [
        RankInfo("b", "3", "host-b", 2),
        RankInfo("a", "10", "host-a", 7),
        RankInfo("a", "2", "host-a", 9),
    ]
    found = [
        (e["RANK"], e["LOCAL_RANK"], e["CUDA_VISIBLE_DEVICES"], e["MASTER_PORT"])
        for e in rank_environments(infos)
    ]
    assert found == [("2", "0", "3", "9"), ("1", "1", "2,10", "9"), ("0", "0", "2,10", "9")]


def test_a_limit_on_kl_fails_the_job_before_anything_is_published(source, folder):
    shutil.rmtree(folder / "model")
    judged = {"evaluate.samples": 1, "export": True, "write_model": False}
    with pytest.raises(SmoothError, match=r"above evaluate\.max_kl=1e-09"):
        run(source, folder, **judged, **{"evaluate.max_kl": 1e-9})
    assert not list(folder.rglob("config.json"))

    result = run(source, folder, **judged, **{"evaluate.max_kl": 0.1})

    assert (result.model, result.quantized) == (None, folder / "quantized")
    assert reused(result) == {"calibrate": True, "search": True, "evaluate": True, "convert": False}
    assert result.summary["gate"]["layers"] == 6
    *_, quality, _sglang, serve = str(result).splitlines()
    assert quality.startswith("Quality:    smoothing cut the KL divergence")
    assert serve == f"Serve:      vllm serve {folder / 'quantized'}"
