"""Latent attention, indexers, delta nets and shared caches: what the family tests do not reach."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.divergence import Judge
from ray_smooth import GateError, SmoothError
from ray_smooth.plan import experts
from tests import command, stages, tiny
from tests.test_checkpoints import edit_json, edited
from tests.test_evaluation import held_out
from tests.test_export import config_of, figures, load_export
from tests.test_quantized_sources import in_fp8

JUDGED = {"export": True, "evaluate.samples": 4, "evaluate.length": 128}
OTHER_INDEXER = """
from dataclasses import replace
from ray_smooth.architecture import Rope, Stack
from ray_smooth.plan.families import deepseek

def blocks(config, index):
    attention, mlp = deepseek.blocks(config, index)
    return [replace(attention, indexer=%s), mlp]

ARCHITECTURE = replace(deepseek.ARCHITECTURE, stacks=[Stack("layers", blocks)])
"""


@pytest.mark.parametrize(
    ("applier", "indexer"),
    [
        ("ln_to_qkv", "None"),
        ("q_latent", "None"),
        ("index_qk", "replace(attention.indexer, rope=Rope(16, neighbours=True))"),
    ],
)
def test_a_fold_that_is_wrong_only_in_the_indexer_fails_the_gate(
    applier, indexer, checkpoint, tmp_path
):
    """With a real top-k, no input of the gate or of the check is long enough to show it."""
    source, file = checkpoint("deepseek_v32", index_topk=2048), tmp_path / "forgetful.py"
    settings = {"smooth.only_appliers": [applier], "smooth.alpha": 0.5}
    assert stages.run(source, tmp_path / "right", **settings).model
    file.write_text(OTHER_INDEXER % indexer)
    with pytest.raises(GateError, match=r"what model\.layers\.0 computes, by .* at ranking"):
        stages.run(source, tmp_path / "wrong", **settings, **{"smooth.architecture": str(file)})


def test_an_indexer_is_observed_only_for_its_own_applier(checkpoint):
    def taps(**settings):
        plan = stages.plan(checkpoint("glm_moe_dsa"), **settings).plan
        return [tap.name for tap in plan.taps if "indexer" in tap.name]

    assert not taps()
    assert taps(**{"smooth.only_appliers": ["index_qk"]}) == [
        f"model.layers.0.self_attn.indexer.{name}.output" for name in ("wq_b", "k_norm")
    ]


def test_the_tiny_indexer_changes_the_logits_that_the_family_tests_compare():
    sparse, dense = (tiny.logits(tiny.build("deepseek_v32", index_topk=k)) for k in (12, 2048))
    assert (sparse - dense).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "changes", "quant"),
    [
        ("deepseek_v32", {"first_k_dense_replace": 2, "index_topk": 2048}, "w4a16"),
        ("qwen3_5", {}, "int8_dynamic"),
    ],
)
def test_transformers_runs_an_export_as_the_evaluation_does(
    name, changes, quant, checkpoint, tmp_path
):
    source, settings = checkpoint(name, **changes), JUDGED | {"quant.group_size": 32}
    result = stages.run(source, tmp_path, quant=quant, **settings)
    ids = held_out(stages.plan(source, **settings))
    found = figures(source, load_export(result.quantized), ids)
    assert found["kl"] == pytest.approx(result.summary["quality"]["smoothed"]["kl"], rel=0.03)
    scaled = [name for name in tiny.tensors(result.quantized) if name.endswith("weight_scale")]
    assert not [name for name in scaled if "indexer" in name or "in_proj_a" in name]


@torch.no_grad()
def test_a_block_fp8_deepseek_goes_to_nvfp4_experts_in_one_command(
    main, in_process, checkpoint, tmp_path
):
    original = checkpoint("deepseek_v3", "bfloat16")
    in_fp8(edited(original, tmp_path / "mtp", tiny.add_prediction_layer), Path("m"), (128, 128))
    own = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(Path("m/config.json"), auto_map=own)
    small = "data.samples=12", "data.length=128", "evaluate.length=128"

    assert "Quantized:" in main(
        "model=m", "output_dir=out", "export=true", "quant=nvfp4_experts", *small
    )

    exported = tiny.tensors(Path("out/quantized"))
    assert exported["model.layers.1.mlp.experts.5.up_proj.weight_packed"].dtype == torch.uint8
    assert exported["model.layers.1.self_attn.q_b_proj.weight"].dtype == torch.float8_e4m3fn
    assert exported["model.layers.2.mlp.experts.5.up_proj.weight"].dtype == torch.bfloat16
    assert r"re:(.*\.)?layers\.2(\..*)?$" in config_of(Path("out"))["ignore"]
    ids = held_out(stages.plan("m", **JUDGED))
    (found,) = Judge(Path("out/model"), None, {"text": ids})(Path("out/quantized"), False).values()
    quality = json.loads(Path("out/summary.json").read_text())["quality"]
    assert found == pytest.approx(quality["smoothed"]["kl"], rel=0.1)


@pytest.mark.parametrize(
    ("quant", "quantized"),
    [("int8_dynamic", False), ("nvfp4", False), ("fp8_static", False), ("w8a16", True)],
)
def test_the_module_that_vllm_absorbs_takes_only_a_scheme_that_is_safe_there(
    quant, quantized, checkpoint
):
    schemes = stages.plan(checkpoint("deepseek_v3"), quant=quant).selection.schemes
    assert ("model.layers.0.self_attn.kv_b_proj" in schemes) == quantized
    assert "model.layers.0.self_attn.q_b_proj" in schemes


def test_kimi_k25_may_call_its_language_model_kimi_k2(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("kimi_k25"), tmp_path / "source")
    text = json.loads((source / "config.json").read_text())["text_config"]
    edit_json(source / "config.json", text_config=text | {"model_type": "kimi_k2"})
    assert stages.run(source, tmp_path / "out").model


def test_the_gate_takes_fewer_of_hunyuans_experts_than_a_token_does(
    checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(experts, "GROUP_ELEMENTS", 1)
    assert stages.run(checkpoint("hunyuan_v1_moe", moe_topk=4), tmp_path).model


def test_kimi_k2_is_smoothed_as_deepseek_and_keeps_its_own_config(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("deepseek_v3"), tmp_path / "source")
    own = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(source / "config.json", model_type="kimi_k2", auto_map=own)
    found = stages.run(source, tmp_path / "kimi").model
    expected = stages.run(checkpoint("deepseek_v3"), tmp_path / "deepseek").model
    assert not tiny.changed(tiny.tensors(found), tiny.tensors(expected))
    assert (found / "config.json").read_bytes() == (source / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "config", "settings", "message"),
    [
        (
            "qwen3_next",
            {"layer_types": ["sliding_attention", "full_attention"]},
            {},
            "gives layer 0 the unknown type 'sliding_attention'",
        ),
        ("qwen3_next", {"linear_value_head_dim": 16}, {}, "other shapes than its config gives"),
        ("deepseek_v3", {"v_head_dim": 16}, {}, "4 heads of 64. The config disagrees"),
        ("deepseek_v3", {"q_lora_rank": None}, {}, r"no tensor .*self_attn\.q_proj"),
        ("deepseek_v3", {}, {"quant.kv_cache": "fp8"}, "Remove quant.kv_cache"),
        ("deepseek_v32", {}, {"quant.kv_cache": "fp8"}, "Remove quant.kv_cache"),
        ("mistral4", {}, {"engine": "vllm"}, "Use engine=transformers"),
    ],
)
def test_what_cannot_work_is_refused_while_planning(
    name, config, settings, message, checkpoint, tmp_path
):
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    assert stages.plan(source, export=True, engine="auto").engine().name == "transformers"
    edit_json(source / "config.json", **config)
    with pytest.raises(SmoothError, match=message):
        stages.plan(source, export=True, **settings).engine()


def test_gemma4_may_ship_the_keys_and_values_that_its_sharing_layers_ignore(checkpoint, tmp_path):
    def add_unused(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            own = tensors[f"model.layers.1.self_attn.{name}.weight"]
            tensors[f"model.layers.3.self_attn.{name}.weight"] = own.clone()

    source = edited(checkpoint("gemma4_text-shared-kv"), tmp_path / "source", add_unused)
    result = stages.run(source, tmp_path / "out", export=True, **{"engine.stream": True})

    tiny.assert_same_logits(tiny.load(result.model), tiny.logits(tiny.load(source)))
    assert "model.layers.3.self_attn.k_proj" in config_of(tmp_path / "out")["ignore"]


GPU_ONLY = """
def causal_conv1d_fn(x, weight, bias=None, activation=None):
    raise RuntimeError("Expected x.is_cuda() to be true")
"""
ON_A_CPU = """
import sys
from tests import stages
stages.DEVICE = stages.torch.device("cpu")
print(stages.run(sys.argv[1], sys.argv[2], **{"data.samples": 2}))
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_an_installed_gpu_kernel_gets_no_cpu_tensors(checkpoint, tmp_path):
    (tmp_path / "causal_conv1d.py").write_text(GPU_ONLY)
    program = [sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r}){ON_A_CPU}"]
    done = command.succeed(checkpoint("qwen3_5"), tmp_path / "out", command=program)
    assert "the whole model passed" in done.stdout
    assert "`causal_conv1d_fn` is falling back" not in done.stderr
