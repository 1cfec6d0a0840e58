"""Statistics and scales in AngelSlim's files."""

import json

import pytest
import torch
from safetensors.torch import load_file

from ray_smooth import SmoothError, SmoothQuantConfig, smooth
from tests import stages, tiny

UNREACHED = "model.layers.1.mlp.experts.4.down_proj"


def their_stats(model, folder):
    """Our own calibration of a model, under AngelSlim's keys."""
    found = {}
    for name, tap in stages.calibrate(stages.plan(model), folder).items():
        key = name.replace("o_proj.input", "attn_out").removesuffix(".input")
        key = key.replace("self_attn.", "self_attn.attn.")
        if key.endswith((".q", ".k", ".attn_out", ".down_proj")):
            found[key] = {"absmax": tap.absmax.tolist(), "ema": tap.ema.tolist(), "call_count": 512}
    return found | {UNREACHED: {"absmax": None, "ema": None, "call_count": 0}}


def saved(path, content):
    path.write_text(json.dumps(content))
    return path


@pytest.fixture(scope="module")
def stats(checkpoint, tmp_path_factory):
    return their_stats(checkpoint("hy_v3"), tmp_path_factory.mktemp("stats"))


def test_its_statistics_give_the_formula_on_the_sites_that_they_cover(
    stats, checkpoint, in_process, tmp_path
):
    model, path = checkpoint("hy_v3"), saved(tmp_path / "smooth_stats.json", stats)
    config = SmoothQuantConfig(alpha={"down": 0.6}, only_appliers=["qk", "vo", "ln_to_mlp", "down"])
    given = {"stats": path, "search.use_ema": True, "evaluate.samples": 1}
    result = smooth(model, tmp_path / "out", config=config, settings=given)

    scales, key = load_file(tmp_path / "out/scales.safetensors"), "model.layers.2.mlp.experts.3"
    weights = tiny.tensors(model)[f"{key}.down_proj.weight"].abs().amax(0)
    ema = torch.tensor(stats[f"{key}.down_proj"]["ema"])
    expected = ema.clamp(min=0.01 * ema.median()) ** 0.6 / weights**0.4
    torch.testing.assert_close(scales[f"{key}:down"], expected / expected.log().mean().exp())
    assert {site.partition(":")[2] for site in scales} == {"qk", "vo", "down"}
    assert (scales["model.layers.1.mlp.experts.4:down"] == 1).all()
    assert "takes the formula" in result.summary["notes"][0]
    assert result.summary["experts"]["reached"] == 11
    tiny.assert_same_logits(tiny.load(result.model), tiny.logits(tiny.load(model)))


def test_its_search_supplies_the_scales(checkpoint, in_process, tmp_path):
    model, scale = checkpoint("hy_v3"), torch.rand(64) + 0.5
    results = {UNREACHED: {"alpha": 0.7, "smooth_weight": scale.tolist(), "loss": 0.1}}
    path = saved(tmp_path / "smooth_alpha_search.json", {"config": {}, "results": results})
    result = smooth(model, tmp_path / "out", settings={"scales": path, "evaluate.samples": 0})

    before, after = tiny.tensors(model), tiny.tensors(result.model)
    assert len(tiny.changed(before, after)) == 2
    assert torch.equal(after[f"{UNREACHED}.weight"], before[f"{UNREACHED}.weight"] * scale)
    assert "calibrate" not in result.summary["stages"]


@pytest.mark.parametrize(
    ("setting", "content", "message"),
    [
        ("stats", {UNREACHED: {"absmax": [1.0] * 32}}, r"another model, or to one rank.*\(32,\)"),
        ("stats", {"model.layers.9.mlp.down_proj": {"absmax": [1.0]}}, "has nothing at"),
        ("stats", {UNREACHED: {"absmax": [float("nan")] * 64}}, "finite magnitudes"),
        ("stats", {UNREACHED: [1.0]}, 'has no "absmax"'),
        ("stats", {UNREACHED: {"absmax": None}}, "holds no statistics"),
        ("stats", {"results": {}}, "Name it in scales="),
        ("scales", {"results": {UNREACHED: {"smooth_weight": [0.0] * 64}}}, "must be above 0"),
        ("scales", {"results": {UNREACHED: {"smooth_weight": [1.0]}}}, "another model"),
    ],
)
def test_files_of_another_shape_are_refused(setting, content, message, checkpoint, tmp_path):
    with pytest.raises(SmoothError, match=message):
        stages.plan(checkpoint("hy_v3"), **{setting: saved(tmp_path / "a.json", content)})


def test_they_cannot_give_a_static_export(stats, checkpoint, tmp_path):
    path = saved(tmp_path / "a.json", stats)
    with pytest.raises(SmoothError, match="A static scale needs statistics"):
        stages.plan(checkpoint("hy_v3"), stats=path, quant="fp8_static", export=True)
