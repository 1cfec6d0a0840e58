"""The newest vLLM and SGLang: their classes load each export whole, and collectors run on vLLM."""

import re
import sys

import pytest
import torch

from ray_smooth import load_stats
from tests import command, stages, tiny
from tests.newest import ALONE, NEWEST
from tests.sglang_parameters import loaded_in_sglang
from tests.test_checkpoints import edit_json, edited
from tests.test_export import BLOCKS
from tests.test_formats import NEW
from tests.test_four_bits import SETTINGS
from tests.test_vllm import assert_same_statistics
from tests.test_vllm_classes import add_deepseeks_prediction_layer, needing_values
from tests.vllm_parameters import loaded_parameters

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

# Every size suits every kernel.
LATENT = BLOCKS | {"moe_intermediate_size": 256, "n_routed_experts": 4}
LATENT |= {"moe_layer_freq": 1}  # as it ships
LATENT |= (
    tiny.REAL_LATENT
    | tiny.NO_AUX
    | {"q_lora_rank": 128, "qk_nope_head_dim": 32, "n_group": 1, "topk_group": 1}
)
MADE_BY_SGLANG = "_weight_bias$|_g_idx"
# For each preset: vLLM's classes for dense layers and for experts, and SGLang's.
CLASSES = {
    "mxfp4": ("W4A4Mxfp4", "W4A4Mxfp4MoEMethod", "W4A16Mxfp4", "Mxfp4MoEMethod"),
    "mxfp4a16": ("W4A4Mxfp4", "PackedMxfp4MoEMethod", "W4A16Mxfp4", "Mxfp4MoEMethod"),
    "mxfp4_experts": ("W8A8Fp8", "W4A4Mxfp4MoEMethod", "W8A8Fp8", "Mxfp4MoEMethod"),
    "mxfp8": ("W8A8Mxfp8", "W8A8Mxfp8MoEMethod", "W8A8MXFp8", None),
    "w4a16_asym": ("WNA16", "WNA16MoEMethod", "WNA16", None),
    "w8a16": ("WNA16", "WNA16MoEMethod", "WNA16", "WNA16MoE"),
    "w4afp8": ("W4A8Fp8", "W4A8Fp8MoEMethod", None, "W4AFP8MoE"),
    "w4a16": ("WNA16", "WNA16MoEMethod", "WNA16", "WNA16MoE"),
    "fp8_block": ("W8A8Fp8", "W8A8Fp8MoEMethod", "W8A8Fp8", "W8A8Fp8MoE"),
    "nvfp4": ("W4A4Fp4", "W4A4Nvfp4MoEMethod", "W4A4Fp4", "W4A4Nvfp4MoE"),
    "nvfp4_experts": ("W8A8Fp8", "W4A4Nvfp4MoEMethod", "W8A8Fp8", "W4A4Nvfp4MoE"),
}


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    def run(source, quant, **options):
        chosen = {f"quant.{key}": value for key, value in options.items()}
        folder, quick = tmp_path_factory.mktemp("out"), {"quant.rounding": "nearest"}
        return stages.run(source, folder, quant=quant, **SETTINGS | quick | chosen)

    return run


@pytest.fixture(scope="module")
def exports(checkpoint, export):
    """Each preset's dense model and its mixture."""
    dense = checkpoint("llama", "bfloat16", **BLOCKS)
    mixture = checkpoint("deepseek_v3", "bfloat16", **LATENT)
    found = {}
    for quant in CLASSES:
        if "experts" not in quant:
            found[quant, False] = export(dense, quant, per_module={"layers.0": "w8a16"})
        options = {"experts": quant} if quant == "w4afp8" else {}
        found[quant, True] = export(mixture, "w4a16" if options else quant, **options)
    return found


def assert_whole(loaded, case, spare="^$"):
    """No parameter is without values, and no tensor of the export is left over."""
    assert not isinstance(loaded, str), f"{case}: {loaded}"
    assert not [name for name in needing_values(loaded.empty) if not re.search(spare, name)], case
    assert not [name for name in loaded.unread if not re.search(spare, name)], case


def class_of(loaded, module):
    (found,) = {one for name, one in loaded.modules.items() if re.search(module, name)} - {"str"}
    return found.removeprefix("CompressedTensors")


def own_class(loaded, routed):
    return class_of(
        loaded, r"1\.mlp\.experts(\.routed_experts)?$" if routed else r"1\.\S*qkv_proj$"
    )


def test_vllm_loads_each_format_whole(exports):
    assert CLASSES.keys() >= set(NEW)
    every = loaded_parameters([result.quantized for result in exports.values()])
    for (quant, routed), loaded in zip(exports, every, strict=True):
        assert_whole(loaded, (quant, routed))
        assert own_class(loaded, routed) == CLASSES[quant][routed]


def test_sglang_loads_each_format_whole_unless_the_summary_says_that_it_cannot(exports):
    every = loaded_in_sglang([result.quantized for result in exports.values()])
    for ((quant, routed), result), loaded in zip(exports.items(), every, strict=True):
        expected = CLASSES[quant][2 + routed]
        assert ("command" in result.summary["serving"]["sglang"]) == bool(expected)
        if expected:
            assert_whole(loaded, (quant, routed), spare=MADE_BY_SGLANG)
            assert own_class(loaded, routed) == expected
        else:
            assert re.search(
                "No compressed-tensors compatible|Unsupported FusedMoe|size of tensor", loaded
            )


def test_vllm_loads_gpt_oss_experts_with_their_biases(checkpoint, export):
    source = checkpoint("gpt_oss", "bfloat16")
    results = [export(source, quant) for quant in ("w4a16", "mxfp4_experts")]
    for result, loaded in zip(
        results, loaded_parameters([r.quantized for r in results]), strict=True
    ):
        assert_whole(loaded, result.quantized, spare="weight_shape$")
        for key in ("w13_weight_packed", "w13_bias", "w2_weight_scale", "w2_bias"):
            stored = tiny.tensors(result.quantized)[f"model.layers.1.mlp.experts.2.{key}"]
            found = loaded.filled[f"model.layers.1.mlp.experts.routed_experts.{key}"][2]
            assert torch.equal(found[tuple(map(slice, stored.shape))].to(stored.dtype), stored)


def test_the_servers_load_a_quantized_head_and_vllm_an_embedding(checkpoint, export):
    source = checkpoint("llama", "bfloat16", tie_word_embeddings=True)
    head = export(source, "w4a16", per_module={"lm_head": "fp8_dynamic"}).quantized
    both = export(source, "w4a16", per_module={"lm_head": "w4a16", "embed_tokens": "w8a16"})

    first, second = loaded_parameters([head, both.quantized])
    for loaded in (first, *loaded_in_sglang([head])):
        assert_whole(loaded, head)
        assert class_of(loaded, "lm_head$") == "W8A8Fp8"
    assert_whole(second, both.quantized)
    assert class_of(second, "embed_tokens$") == "EmbeddingWNA16Int"


def name_siglip_as_it_ships(tensors):
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)


@pytest.mark.parametrize("name", ["idefics3", "qwen2_5_vl", "gemma3-vision"])
def test_vllm_loads_a_quantized_tower(name, checkpoint, export, tmp_path):
    source = edited(checkpoint(name, "bfloat16"), tmp_path / "source", name_siglip_as_it_ships)
    result = export(source, "w4a16", per_module={"*vis*": "w8a16"})
    (loaded,) = loaded_parameters([result.quantized])
    assert_whole(loaded, name, spare=r"\.head\.")  # SigLIP's own, which no model uses
    assert class_of(loaded, r"vis.*0\.(self_)?attn\.qkv(_proj)?$") == "WNA16"


def test_both_servers_load_a_prediction_layer_with_a_scheme_or_without(
    checkpoint, export, tmp_path
):
    original = checkpoint("deepseek_v3", "bfloat16", **LATENT)
    source = edited(original, tmp_path / "source", add_deepseeks_prediction_layer)
    edit_json(source / "config.json", num_nextn_predict_layers=1)
    rules = {"model.layers.2": "w8a16"}
    folders = [export(source, "w4a16", per_module=one).quantized for one in (None, rules)]

    drafts = loaded_parameters(folders, ["vllm.model_executor.models.deepseek_mtp:DeepSeekMTP"] * 2)
    drafts += loaded_in_sglang([], folders)
    # A draft borrows the model's embedding and head.
    others = r"^(?!model\.layers\.2\.|model\.(decoder|[eh]norm|eh_proj))|embed_tokens|\.head\."
    for loaded, kind in zip(drafts, ["UnquantizedLinearMethod", "WNA16"] * 2, strict=True):
        assert_whole(loaded, kind, spare=f"{others}|{MADE_BY_SGLANG}")
        assert class_of(loaded, "o_proj$") == kind


def test_the_patches_fit_the_newest_vllm():
    found = command.succeed(command=[sys.executable, "-m", "ray_smooth.patches.check"], **ALONE)
    assert "ok      vLLM 0.36" in found.stdout


@pytest.mark.parametrize(("name", "ranks"), [("llama", 2), ("qwen3_moe", 1)])
def test_collectors_on_the_newest_vllm_match_transformers(name, ranks, checkpoint, tmp_path):
    source = checkpoint(name)
    settings = [f"model={source}", f"output_dir={tmp_path / 'vllm'}", "stage=calibrate"]
    settings += ["engine=vllm", f"engine.tensor_parallel_size={ranks}"]
    command.succeed(*settings, *command.SMALL, **NEWEST)

    assert '"vllm": "0.36' in (tmp_path / "vllm/summary.json").read_text()
    expected = stages.calibrate(stages.plan(source), tmp_path / "oracle")
    assert_same_statistics(load_stats(tmp_path / "vllm"), expected)


OFFERED_KEYS = """
from types import SimpleNamespace
import torch
from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key
from ray_smooth.engines.vllm_engine import VllmEngine
from ray_smooth.patches import variables

linear, tap = torch.nn.Linear(2, 2), SimpleNamespace(vllm=SimpleNamespace(point="input"))
linear._input_quant_key = "fp8"
variables.register()
engine = SimpleNamespace(_taps=[tap], _expert_taps={}, _module=lambda _: linear, _feed=print)
with VllmEngine._attach(engine, None):
    hooked = get_input_quant_key(linear)
print(hooked, get_input_quant_key(linear))
"""


def test_the_newest_vllm_quantizes_no_input_ahead_of_a_hooked_layer():
    found = command.succeed(command=[sys.executable, "-c", OFFERED_KEYS], **NEWEST)
    assert found.stdout.splitlines()[-1] == "None fp8"
