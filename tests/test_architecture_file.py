"""A family and an applier from outside the package: the example in the manual."""

import re

import pytest
import torch
import transformers

from ray_smooth import GateError, SmoothError, SmoothQuantConfig, smooth_module
from tests import stages, tiny
from tests.command import ROOT

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.S)[1]


def starcoder(activation):
    torch.manual_seed(0)
    config = transformers.Starcoder2Config(**tiny.LLAMA, hidden_act=activation)
    return tiny.plant_outliers(transformers.Starcoder2ForCausalLM(config).eval())


def config_with(text, folder, **fields):
    (folder / "family.py").write_text(text)
    return SmoothQuantConfig(architecture=folder / "family.py", alpha=0.6, **fields)


def test_the_example_adds_a_family_and_an_applier(tmp_path):
    model = starcoder("relu")
    source = tiny.save(model, tmp_path / "source")
    config = config_with(
        EXAMPLE, tmp_path, per_module={"layers.1": {"appliers": ["fc_to_proj", "qk"]}}
    )

    job, _, _ = stages.smooth(source, tmp_path, config)

    order = ["ln_to_qkv", "vo", "ln_to_mlp", "fc_to_proj", "fc_to_proj", "qk"]
    assert [planned.site.applier for planned in job.plan.applied] == order
    assert "model.layers.1.mlp.c_proj.weight" in tiny.changed(
        tiny.tensors(source), tiny.tensors(tmp_path / "model")
    )
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(model))


def test_the_gate_refuses_an_applier_that_is_not_exact(tmp_path):
    config = config_with(EXAMPLE.replace('== "relu"', '== "gelu"'), tmp_path)
    with pytest.raises(GateError, match=r"at mlp\.c_proj"):
        smooth_module(starcoder("gelu"), [tiny.token_ids()], config)


def test_the_gate_in_memory_takes_the_longest_batch(tmp_path):
    config = config_with(
        EXAMPLE.replace("rope=Rope(", "rope=None and Rope("), tmp_path, only_appliers=["qk"]
    )
    with pytest.raises(GateError):
        smooth_module(starcoder("relu"), [tiny.token_ids(0, (200, 1)), tiny.token_ids()], config)


@pytest.mark.parametrize("has_rope", [[0, 1], [1, 0]])
def test_the_gate_builds_each_layer_with_its_own_switches(has_rope, tmp_path):
    torch.manual_seed(0)
    model = transformers.SmolLM3ForCausalLM(
        transformers.SmolLM3Config(**tiny.LLAMA, no_rope_layers=has_rope)
    )
    source = tiny.save(tiny.plant_outliers(model), tmp_path / "source")
    text = (
        EXAMPLE.replace("starcoder2", "smollm3")
        .replace("c_fc", "up_proj")
        .replace("c_proj", "down_proj")
    )
    right, wrong = (
        text.replace("rope=Rope(", f"rope=None if not config.no_rope_layers[{i}] else Rope(")
        for i in ("index", "1 - index")
    )

    stages.smooth(source, tmp_path / "right", config_with(right, tmp_path, only_appliers=["qk"]))
    with pytest.raises(GateError, match=f"layers.{has_rope.index(1)}"):
        stages.smooth(
            source, tmp_path / "wrong", config_with(wrong, tmp_path, only_appliers=["qk"])
        )


def test_a_second_applier_on_one_activation_sees_it_smoothed(tmp_path):
    config = config_with(EXAMPLE.replace("down=down)", 'down=down, activation="relu")'), tmp_path)
    scales = smooth_module(starcoder("relu"), [tiny.token_ids()], config)
    first, second = (
        scales["model.layers.0.mlp:relu_bridge"],
        scales["model.layers.0.mlp.c_proj:fc_to_proj"],
    )
    assert first.log().std() > 0.2
    assert second.log().abs().median() < 0.01  # the same alpha finds nothing left to move


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = (", "failed: SyntaxError"),
        ("x = 1", "must set ARCHITECTURE"),
        (EXAMPLE.replace('["starcoder2"]', '["other"]'), "describes other"),
        (
            EXAMPLE.replace("mlp.c_fc", "mlp.fc"),
            r"no tensor model.layers.0.mlp.fc.weight.*Nearest: model.layers.0.mlp.c_fc",
        ),
        (EXAMPLE.replace("config.hidden_act", "config.act"), "cannot describe model.layers.0.*act"),
        (EXAMPLE.replace("source=up", "source=q"), "has 128 channels"),
        (EXAMPLE.replace("[attention, mlp, ", "["), "needs an Attention or an MLP"),
    ],
    ids=range(7),
)
def test_a_broken_file_is_refused(text, message, tmp_path):
    with pytest.raises(SmoothError, match=message):
        smooth_module(starcoder("relu"), [tiny.token_ids()], config_with(text, tmp_path))
