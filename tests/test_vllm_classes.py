"""Families and layers that CPU vLLM cannot run: its classes have our taps, and load our exports."""

import re

import pytest
import torch

from ray_smooth import SmoothQuantConfig
from ray_smooth.plan.site import APPLIERS
from tests import stages, tiny
from tests.test_checkpoints import edit_json, edited
from tests.vllm_parameters import loaded_parameters

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

EVERYTHING = SmoothQuantConfig(only_appliers=APPLIERS, alpha=0.5)
EXPORT = {"export": True, "stage": "convert", "data.samples": 6, "quant": "nvfp4_experts"}
ON_CUDA = "vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM"
PREDICTORS = [
    "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
    "vllm.models.deepseek_v32.nvidia.mtp:DeepseekV32MTP",
]


def needing_values(names):
    """The KV cache's scales need none."""
    return [
        name
        for name in names
        if not re.search(r"\._?[qkv]_scale$|\.prob_scale$|_zero_point$", name)
    ]


def assert_has_taps(modules, source, base):
    for tap in stages.plan(source, EVERYTHING).plan.taps:
        for module in filter(None, (tap.vllm.module, tap.vllm.norm)):
            assert f"{base}.layers.{tap.layer.index}.{module}" in modules


def assert_has_indexer(filled, module, stored, layer):
    for name in ("wq_b", "k_norm", "wk", "weights_proj"):
        expected = stored[f"{layer}.self_attn.indexer.{name}.weight"]
        found = filled[f"{module}.self_attn.indexer.{name}.weight"]
        assert torch.equal(found.float(), expected.float()), name


def test_vllms_classes_have_every_tap_and_load_the_export(checkpoint, tmp_path):
    cases = [(name, kind) for name in ("deepseek_v32", "glm_moe_dsa") for kind in (None, ON_CUDA)]
    sources = {name: checkpoint(name, "bfloat16", **tiny.REAL_SPARSE) for name, _ in cases}
    exports = {
        name: stages.run(source, tmp_path / name, EVERYTHING, **EXPORT).quantized
        for name, source in sources.items()
    }

    loaded = loaded_parameters([exports[name] for name, _ in cases], [kind for _, kind in cases])

    for (name, kind), (filled, empty, modules, _) in zip(cases, loaded, strict=True):
        assert not needing_values(empty), (name, kind)
        assert_has_taps(modules, sources[name], "model")
        first = "model.layers.0"
        assert_has_indexer(filled, first, tiny.tensors(exports[name]), first)


def drop_towers(tensors):
    """transformers saves them under other names than those that ship."""
    for name in [name for name in tensors if not name.startswith("language_model.")]:
        del tensors[name]


def test_vllms_wrapper_for_kimi_has_every_tap_and_loads_the_export(checkpoint, tmp_path):
    source = checkpoint("kimi_k25", "bfloat16", **tiny.REAL_LATENT)
    export = stages.run(source, tmp_path / "out", **EXPORT).quantized

    ((_, empty, modules, _),) = loaded_parameters([edited(export, tmp_path / "text", drop_towers)])

    assert not [name for name in needing_values(empty) if name.startswith("language_model.")]
    assert_has_taps(modules, source, "language_model.model")


def add_deepseeks_prediction_layer(tensors):
    tiny.add_prediction_layer(tensors)
    norm, table = tensors["model.norm.weight"], tensors["lm_head.weight"]
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm)
    own |= dict.fromkeys(("embed_tokens", "shared_head.head"), table)
    own["eh_proj"] = table[: len(norm)].repeat(1, 2)
    tensors |= {f"model.layers.2.{name}.weight": x.clone() for name, x in own.items()}


def test_vllm_loads_the_prediction_layer_of_an_export(checkpoint, tmp_path):
    original = checkpoint("deepseek_v32", "bfloat16", **tiny.REAL_SPARSE)
    source = edited(original, tmp_path / "source", add_deepseeks_prediction_layer)
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    export = stages.run(source, tmp_path / "out", **EXPORT).quantized
    stored, block = tiny.tensors(source), "model.layers.2.mtp_block"

    for filled, empty, *_ in loaded_parameters([export] * len(PREDICTORS), PREDICTORS):
        assert not needing_values(empty)
        assert_has_indexer(filled, block, stored, "model.layers.2")
        (downs,) = (x for name, x in filled.items() if name.endswith("w2_weight"))
        assert torch.equal(downs[3], stored["model.layers.2.mlp.experts.3.down_proj.weight"])
