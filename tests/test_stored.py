"""Runs that each format version stored, in tests/stored/. Add to them, and never change one."""

import json
import os
import shutil
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file

from ray_smooth import SmoothError, api, load_stats, smooth
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.source import find_source
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import compose
from ray_smooth.stats.gradients import Gradients
from ray_smooth.utils.devices import CPU
from ray_smooth.utils.upgrade import FORMAT_VERSION
from tests import command, stages
from tests.command import contents


def dotted(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def settings(request, tmp_path, monkeypatch):
    """Every setting of the stored run, whose copy is the working folder."""
    shutil.copytree(command.ROOT / f"tests/stored/{request.param}", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    os.utime("source/model.safetensors", (0, 0))  # its time is part of the fingerprint
    stored = dict(dotted(json.loads(Path("settings.json").read_text())))
    return {"quant.rounding": "nearest"} | stored  # as the changelog says for format 1


def test_the_same_command_finds_every_stage_done(settings, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    before = contents(Path("out"))
    result = api.run(compose(settings))
    summary = result.summary
    rounded = ["round"] if Path("out/levels").exists() else []
    reused = [name for name, stage in summary["stages"].items() if stage["reused"]]
    assert reused == ["calibrate", "search", *rounded, "evaluate", "convert"]
    assert ("Delete evaluation.json to get" in str(result)) != ("intervals" in summary["quality"])
    assert before.items() <= contents(Path("out")).items()


@pytest.mark.parametrize("settings", [1], indirect=True)
def test_the_command_of_format_1_names_the_setting_that_keeps_its_export(settings):
    before = contents(Path("out"))
    del settings["quant.rounding"]
    with pytest.raises(SmoothError, match=r"To keep it, set quant\.rounding=nearest\."):
        api.run(compose(settings))
    assert before.items() <= contents(Path("out")).items()


def test_the_statistics_open_whole(settings):
    stats, model = load_stats("out"), load_file("source/model.safetensors")
    ids = [json.loads(line) for line in Path("ids.jsonl").read_text().splitlines()]
    x = model["model.embed_tokens.weight"][torch.tensor(ids).flatten()]
    normed = torch.rms_norm(x, [16], model["model.layers.0.input_layernorm.weight"], 1e-6)
    first = stats["model.layers.0.self_attn.q_proj.input"]
    assert (len(stats), first.tokens, first.sequences) == (9, 128, 8)
    # Each channel's absmax is the size of some token there.
    assert (normed.abs() - torch.from_numpy(first.absmax)).abs().amin(0).max() < 1e-5


def test_the_scales_give_the_same_checkpoints_and_the_rows_a_new_search(settings, in_process):
    shutil.copytree("out", "stored")
    for folder in ("model", "quantized"):
        shutil.rmtree(f"out/{folder}")
    assert api.run(compose(settings)).summary["stages"]["search"]["reused"]
    for folder in ("model", "quantized"):
        found, stored = (
            load_file(f"{root}/{folder}/model.safetensors") for root in ("out", "stored")
        )
        torch.testing.assert_close(found, stored, rtol=0, atol=0)

    again = smooth("source", "again", settings={"stats": "stored/stats", "stage": "search"})
    assert again.summary["sites"]["smoothed"] >= 4
    assert again.summary["sites"]["mean_loss"] > 0


@pytest.mark.parametrize("settings", range(2, FORMAT_VERSION + 1), indirect=True)
def test_a_run_from_the_statistics_gets_their_held_out_text(settings):
    text = stages.plan("source", stats="out", **{"evaluate.samples": 4}).held_out
    assert text.digest() == json.loads(Path("out/evaluation.json").read_text())["digest"]


@pytest.mark.parametrize("settings", range(3, FORMAT_VERSION + 1), indirect=True)
def test_rows_that_were_stored_by_layer_give_the_same_scales(settings, in_process):
    found = []
    for stats in ("out/stats", "streamed/stats"):
        smooth("source", f"from/{stats}", settings={"stats": stats, "stage": "search"})
        found.append(load_file(f"from/{stats}/scales.safetensors"))
    assert [path.name for path in Path("streamed/stats/rows").iterdir()] == [
        "chunk-00000-layers.0.safetensors"
    ]
    torch.testing.assert_close(*found, rtol=1e-3, atol=0)


@pytest.mark.parametrize("settings", range(3, FORMAT_VERSION + 1), indirect=True)
def test_stored_gradients_give_the_scales_that_fresh_ones_do(settings, in_process):
    settings |= {"stage": "search"}
    api.run(compose(settings | {"output_dir": "fresh", "calibrate.gradients": True}))
    for name in ("costed", "weighed", "out"):
        own = {"output_dir": f"from/{name}", "stats": f"{name}/stats", "data.path": None}
        api.run(compose(settings | own))
    fresh, costed, weighed, plain = (
        load_file(f"{folder}/scales.safetensors")
        for folder in ("fresh", "from/costed", "from/weighed", "from/out")
    )
    torch.testing.assert_close(costed, fresh, rtol=0.02, atol=0)
    assert not all(torch.allclose(plain[site], weighed[site], rtol=0.02) for site in fresh)


@pytest.mark.parametrize("settings", [3], indirect=True)
def test_gradients_without_input_costs_open_whole(settings):
    """All else is the same, but for the weights at the experts' input, which had another rule."""
    job, found = prepare(compose(settings), find_source(settings["model"])), []
    for name in ("weighed", "costed"):
        stored = Gradients(Path(name, "stats"), True, CPU)
        taps = [tap for tap in job.plan.taps if stored.rows(tap)]
        found.append({tap.name: vars(stored.rows(tap)) for tap in taps})
        assert (stored.input_costs(taps[0], Folds()) is None) == (name == "weighed")
        for key in ("first_R", "later_R"):
            assert found[-1]["model.layers.0.mlp.input"].pop(key).min() > 0
    assert len(taps) == 6
    torch.testing.assert_close(*found, rtol=0.01, atol=1e-3)
