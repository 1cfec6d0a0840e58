import re

import numpy as np
import pytest
import torch

from ray_smooth import SmoothQuantConfig, smooth_module
from ray_smooth.plan.families import WRAPPERS, built_in
from ray_smooth.plan.site import APPLIERS
from tests import stages, tiny
from tests.command import ROOT
from tests.device import DEVICE
from tests.marks import in_ci

EVERYTHING = SmoothQuantConfig(only_appliers=APPLIERS, alpha=0.7)
COLUMNS = ("ln_to_qkv", "qk", "vo", "ln_to_mlp", "down", "relu_bridge")  # of the manual's table


def spread(tap):
    return tap.absmax.max() / np.median(tap.absmax[tap.absmax > 0])


@pytest.mark.parametrize("name", in_ci(list(tiny.FAMILIES)[::3], tiny.FAMILIES))
def test_a_checkpoint_keeps_its_logits_while_its_outliers_shrink(name, checkpoint, tmp_path):
    job, before, _ = stages.smooth(checkpoint(name), tmp_path, EVERYTHING)

    assert {planned.site.applier for planned in job.plan.applied} == tiny.FAMILIES[name].appliers
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(checkpoint(name))))
    after = stages.calibrate(stages.plan(tmp_path / "model", EVERYTHING), tmp_path / "again")
    for planned in job.plan.applied:
        tap = planned.site.taps[-1]
        assert spread(after[tap]) < 0.9 * spread(before[tap]), planned.site.name


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_a_module_in_memory_keeps_its_logits(name):
    model = tiny.build(name).to(DEVICE)
    expected, before = tiny.logits(model), tiny.snapshot(model)

    scales = smooth_module(model, [tiny.token_ids(0), {"input_ids": tiny.token_ids(1)}], EVERYTHING)

    assert {site.rpartition(":")[2] for site in scales} == tiny.FAMILIES[name].appliers
    assert all(scale.max() / scale.min() > 1.5 for scale in scales.values())
    assert tiny.changed(before, tiny.snapshot(model))
    tiny.assert_same_logits(model, expected)


@pytest.mark.parametrize("applier", sorted(tiny.GATED))
@pytest.mark.parametrize("name", ["llama", "mistral-wide-heads", "qwen2", "qwen3"])
def test_each_applier_alone_keeps_the_logits(name, applier, checkpoint, tmp_path):
    config = SmoothQuantConfig(only_appliers=[applier], alpha=0.5)
    stages.smooth(checkpoint(name), tmp_path, config)

    changed = tiny.changed(tiny.tensors(checkpoint(name)), tiny.tensors(tmp_path / "model"))
    assert {tensor.split(".")[-2] for tensor in changed} == {
        "ln_to_qkv": {"input_layernorm", "q_proj", "k_proj", "v_proj"},
        "qk": {"q_norm", "k_norm"} if name == "qwen3" else {"q_proj", "k_proj"},
        "vo": {"v_proj", "o_proj"},
        "ln_to_mlp": {"post_attention_layernorm", "gate_proj", "up_proj"},
        "down": {"up_proj", "down_proj"},
    }[applier]
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(checkpoint(name))))


def test_the_table_covers_every_family():
    tested = {model_type for family in tiny.FAMILIES.values() for model_type in family.model_types}
    inner = {f"{name}_text" for name in WRAPPERS}
    assert tested >= ({*built_in(), *WRAPPERS} - inner)


def test_the_manual_lists_each_family_with_its_appliers():
    rows = re.findall(r"^\| (`.+?) \|(.+)\|$", (ROOT / "docs/families.md").read_text(), re.M)
    listed = {}
    for names, cells in rows:
        marks = [cell.strip() for cell in cells.split("|")]
        if len(marks) > len(COLUMNS):
            fits = {applier for applier, mark in zip(COLUMNS, marks, strict=False) if mark}
            fits |= set(re.findall(r"`(\w+)`", marks[len(COLUMNS)]))
            listed |= dict.fromkeys(re.findall(r"`(\w+)`", names), fits)
    for family in tiny.FAMILIES.values():
        if (inner := family.model_types[-1]) not in WRAPPERS:
            assert family.appliers <= listed[inner], inner


def test_a_wrapper_warns_and_keeps_its_vision_tower(checkpoint, tmp_path):
    job, _, _ = stages.smooth(checkpoint("llava"), tmp_path)

    changed = tiny.changed(tiny.tensors(checkpoint("llava")), tiny.tensors(tmp_path / "model"))
    assert changed
    assert all("language_model" in name for name in changed)
    assert any("Only text calibrates" in note for note in job.notes)


@pytest.mark.parametrize("name", ["gemma2", "gemma3"])
def test_a_bfloat16_gemma_hands_its_norms_rounding_to_the_sinks(name, checkpoint, tmp_path):
    source = checkpoint(name, "bfloat16")
    config = SmoothQuantConfig(only_appliers=["ln_to_mlp"], alpha=1.0)
    _, _, scales = stages.smooth(source, tmp_path, config)

    norm = "model.layers.0.pre_feedforward_layernorm.weight"
    before, after = (1 + tiny.tensors(f)[norm].float() for f in (source, tmp_path / "model"))
    torch.testing.assert_close(
        after * scales["model.layers.0.mlp:ln_to_mlp"], before, rtol=1e-6, atol=0
    )
    assert after.abs().min() >= 1 / 32
