"""`evaluate.compare`, and the verdict that holds an export against plain FP8."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import save_file

from ray_smooth import SmoothError
from ray_smooth.report.verdict import standing
from ray_smooth.utils.records import read_record
from tests import stages, tiny
from tests.marks import slow_matrix
from tests.test_evaluation import held_out
from tests.test_export import BLOCKS, MIXED, figures, load_export
from tests.test_quantized_sources import in_fp8

JUDGED = {"evaluate.samples": 4, "evaluate.length": 256, "write_model": False}
JUDGED |= {"evaluate.require_gain": False, "quant.group_size": 32}


def compared(source, folder, *others, **settings):
    return stages.run(
        source, folder, **JUDGED | settings, **{"evaluate.compare": [*map(str, others)]}
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"quant": "w4a16", "quant.per_module": MIXED | {"lm_head": "fp8_dynamic"}}),
        ("llama", {"quant": "fp8_static", "quant.kv_cache": "fp8"}),
        ("granitemoe", {"quant": "nvfp4"}),
        *slow_matrix(
            *(("llama", {"quant": q}) for q in ("int8_static", "mxfp4", "w4a16_asym", "w4a8")),
            ("qwen2_moe", {"quant": "nvfp4_experts"}),
            *(
                (name, {"quant": "w4a16"})
                for name in ("gemma4_text-moe", "mistral4", "qwen3_vl_moe")
            ),
            *((name, {"quant": "w4a16"}) for name in ("llama4_text", "deepseek_v3", "mixtral")),
            ("gpt_neox", {"quant": "int8_dynamic"}),
        ),
    ],
)
def test_an_export_scores_as_in_its_own_run(name, settings, checkpoint, tmp_path):
    other = stages.run(checkpoint(name), tmp_path / "a", export=True, **JUDGED | settings)
    (found,) = compared(checkpoint(name), tmp_path / "b", other.quantized).summary["compared"]
    assert found["smoothed"] == pytest.approx(other.summary["quality"]["smoothed"], rel=0.02)


def test_it_is_that_of_transformers_and_is_saved(checkpoint, tmp_path):
    other = stages.run(checkpoint(), tmp_path / "a", export=True, quant="w4a8", **JUDGED).quantized
    result = compared(checkpoint(), tmp_path / "b", other, checkpoint())
    found, same = result.summary["compared"]
    ids = held_out(stages.plan(checkpoint(), **JUDGED))
    expected = figures(checkpoint(), load_export(other), ids)["kl"]
    assert found["smoothed"]["kl"] == pytest.approx(expected, rel=0.05)
    assert abs(same["smoothed"]["kl"]) < 1e-7
    low, high = found["difference"]
    ours, theirs = (
        np.array([one["smoothed"]["kl"] for one in figures["sequences"]])
        for figures in (read_record(tmp_path / f"{run}/evaluation.json") for run in "ba")
    )
    width = 3.1824 * (ours - theirs).std(ddof=1) / 2  # Student's t, for four sequences
    assert [(high + low) / 2, (high - low) / 2] == pytest.approx(
        [(ours - theirs).mean(), width], rel=0.02
    )
    assert f" {other}, which takes" in str(result)
    card = (tmp_path / "a/quantized/README.md").read_text()

    workers = stages.InProcess()
    assert compared(checkpoint(), tmp_path / "b", other, workers=workers).summary["compared"] == [
        found
    ]
    assert (workers.ran, (other / "README.md").read_text()) == ([], card)
    tensors = tiny.tensors(other)
    tensors["model.layers.0.mlp.down_proj.weight_scale"] *= 2
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    (spoilt,) = compared(checkpoint(), tmp_path / "b", other).summary["compared"]
    assert spoilt["smoothed"]["kl"] > 2 * expected


def test_a_model_in_fp8_blocks_has_its_activations_rounded(checkpoint, tmp_path):
    source = checkpoint("llama", "bfloat16", **BLOCKS)
    other, values = in_fp8(source, tmp_path / "fp8", (128, 128))
    decoded = shutil.copytree(source, tmp_path / "decoded")
    save_file(values, decoded / "model.safetensors", {"format": "pt"})
    whole, weights = compared(source, tmp_path / "out", other, decoded).summary["compared"]
    assert whole["smoothed"]["kl"] > 1.2 * weights["smoothed"]["kl"] > 0


def test_what_cannot_be_compared_is_refused_by_the_plan(checkpoint, tmp_path):
    export = stages.run(checkpoint(), tmp_path / "a", export=True, **JUDGED).quantized
    skewed = shutil.copytree(export, tmp_path / "skewed")
    config = json.loads((skewed / "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"]["symmetric"] = (
        False
    )
    (skewed / "config.json").write_text(json.dumps(config))
    causes = {tmp_path / "none": "no such folder", checkpoint(hidden_size=64): "another model"}
    for other, cause in (causes | {skewed: "asymmetric"}).items():
        with pytest.raises(SmoothError, match=f"evaluate.compare cannot take {other}: .*{cause}"):
            compared(checkpoint(), None, other, stage="plan")
    config = json.loads((export / "config.json").read_text())

    def with_transform(location):
        group = {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}
        config["quantization_config"]["transform_config"] = {"config_groups": {"R1": group}}
        (export / "config.json").write_text(json.dumps(config))

    with_transform("input")
    with pytest.raises(SmoothError, match="online transforms"):
        compared(checkpoint(), None, export, stage="plan")
    with_transform("weight_input")
    assert "compare" in str(compared(checkpoint(), None, export, stage="plan"))


def test_the_verdict_comes_first_and_holds_the_export_against_plain_fp8(checkpoint, tmp_path):
    result = stages.run(checkpoint(), tmp_path / "a", export=True, quant="w4a16", **JUDGED)
    fp8 = stages.run(checkpoint(), tmp_path / "b", quant="fp8_dynamic", **JUDGED).summary["quality"]
    quality, first = result.summary["quality"], str(result).splitlines()[0]
    ours, theirs = quality["smoothed"]["kl"], fp8["quantized"]["kl"]
    assert fp8["fp8_dynamic"] == fp8["quantized"]
    assert quality["fp8_dynamic"]["kl"] == pytest.approx(theirs, rel=0.02)
    assert first == f"Verdict:    {result.summary['verdict']}"
    assert f"loses {standing(ours, theirs, quality['against_fp8'])} plain fp8_dynamic" in first
    assert f"which has {theirs:.3g} on the same text" in first
    assert first.endswith("on Ampere, Ada, Hopper and Blackwell, and SGLang serves it too.")
    page = (tmp_path / "a/report.html").read_text()
    assert page.index('id="verdict"') < page.index('class="cards"')


def test_an_export_without_figures_says_so(checkpoint, tmp_path):
    assert (
        "its loss is unknown" in stages.run(checkpoint(), tmp_path, export=True).summary["verdict"]
    )


@pytest.mark.parametrize(
    ("ours", "interval", "words"),
    [
        (0.4, [-0.7, -0.5], "60% less than"),
        (3.0, [1.0, 3.0], "3.0 times as much as"),
        (1.05, [0.01, 0.09], "about as much as"),
        (2.0, [-0.1, 2.1], "neither clearly more nor clearly less than"),
    ],
)
def test_a_difference_is_named_only_if_the_text_shows_it(ours, interval, words):
    assert standing(ours, 1.0, interval) == words
