"""What an export, its commands and the engines do for the sake of vLLM and SGLang."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from ray_smooth import SmoothError
from ray_smooth.actors.collector import engine_environment
from ray_smooth.engines.vllm_options import llm_environment, llm_options
from ray_smooth.export.config import quantization_config
from ray_smooth.export.serving import vllm_needs
from ray_smooth.report.commands import with_commands
from ray_smooth.report.needs import needs
from tests import stages, tiny
from tests.command import ROOT
from tests.test_checkpoints import edited
from tests.test_export import BLOCKS
from tests.test_formats import WIDE_EXPERTS
from tests.test_four_bits import JUDGED, SETTINGS, divergence

KV_B = "model.layers.1.self_attn.kv_b_proj"


def planned(source, quant, **settings):
    options = {f"quant.{key}": value for key, value in settings.items()}
    return stages.plan(source, quant=quant, **SETTINGS | options)


def commands(job):
    """vLLM's, and SGLang's or its refusal."""
    found = with_commands(job, job.selection, Path("out"))
    return found["command"], found["sglang"].get("command") or found["sglang"]["refusal"]


def covers(patterns, module):
    return any(re.match(pattern.removeprefix("re:"), module) for pattern in patterns)


def config_of(job):
    return quantization_config(job.selection, job.layout, job.shapes)


@pytest.mark.parametrize(
    ("quant", "settings", "vllm", "sglang"),
    [
        ("w4a16", {}, "vllm serve out", "sglang serve --model-path out"),
        ("mxfp4a16", {}, "vllm serve out --linear-backend marlin", "sglang serve --model-path out"),
        (
            "w4a8",
            {},
            "VLLM_STRICT_QUANT_SCHEME=1 vllm serve out --linear-backend humming",
            "it has no kernel for dense layers with int8 activations per token and int4 weights",
        ),
        ("w4afp8", {}, "vllm serve out --dtype bfloat16", "it has no kernel for dense layers"),
        ("int8_dynamic", {}, "vllm serve out", "it has no kernel for experts with int8"),
        ("mxfp8", {}, "vllm serve out", "it has no kernel for experts with mxfp8"),
        ("mxfp4_experts", {}, "vllm serve out", "its class for this family does not read experts"),
        (
            "fp8_dynamic",
            {"experts": "w4afp8"},
            "vllm serve out --dtype bfloat16",
            "it takes experts",
        ),
        (
            "nvfp4_experts",
            {"kv_cache": "fp8"},
            "vllm serve out --kv-cache-dtype fp8",
            "sglang serve --model-path out --disable-shared-experts-fusion "
            "--kv-cache-dtype fp8_e4m3",
        ),
    ],
)
def test_each_server_gets_its_command_or_its_reason(quant, settings, vllm, sglang, checkpoint):
    source = checkpoint() if quant == "mxfp4a16" else checkpoint("qwen2_moe", **WIDE_EXPERTS)
    found = commands(planned(source, quant, **settings))
    assert found[0] == vllm
    assert found[1] == sglang if sglang.startswith("sglang") else found[1].startswith(sglang)


def test_the_plan_says_which_gpu_its_figure_is_for(checkpoint):
    text = needs(planned(checkpoint(), "mxfp4"))
    assert "The evaluation's figures are for Blackwell" in text
    assert "SGLang runs it with finer activations on Ampere" in text
    assert "figures are for" not in needs(planned(checkpoint(), "w4a16"))


def test_experts_of_w4a8_keep_their_activations_unless_asked(checkpoint):
    def inputs(**settings):
        schemes = planned(checkpoint("mixtral"), "w4a8", **settings).selection.schemes
        return {("experts" in name, bool(one.activations)) for name, one in schemes.items()}

    assert inputs() == {(False, True), (True, False)}
    assert inputs(experts="w4a8") == {(False, True), (True, True)}


@pytest.mark.parametrize(
    ("quant", "stays"),
    [
        *((quant, True) for quant in ("fp8_dynamic", "nvfp4_experts", "nvfp4a16", "mxfp4a16")),
        *((quant, False) for quant in ("w4a16", "w4a16_asym", "w8a16", "mxfp8")),
    ],
)
def test_kv_b_proj_is_quantized_only_where_both_servers_keep_its_values(quant, stays, checkpoint):
    job = planned(checkpoint("deepseek_v3"), quant)
    assert (KV_B not in job.selection.schemes) == covers(config_of(job)["ignore"], KV_B) == stays


@pytest.mark.parametrize(
    ("name", "quant", "setting", "shown"),
    [
        ("mixtral", "w4a8", {"quant.experts": "w4a8"}, "quant.experts=w4a8"),
        (
            "deepseek_v3",
            "fp8_dynamic",
            {"quant.per_module": {"*.kv_b_proj": "fp8_dynamic"}},
            "'quant.per_module={*.kv_b_proj:fp8_dynamic}'",
        ),
    ],
)
def test_an_export_of_an_earlier_default_is_kept_by_the_setting_that_the_error_names(
    name, quant, setting, shown, checkpoint, tmp_path
):
    result = stages.run(checkpoint(name), tmp_path, quant=quant, **SETTINGS | setting)
    assert "SGLang cannot serve it" in str(result)
    with pytest.raises(SmoothError, match=re.escape(f"To keep it, set {shown}.")):
        stages.run(checkpoint(name), tmp_path, quant=quant, **SETTINGS)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("llama", "self_attn.qkv_proj"),
        ("llama", "mlp.gate_up_proj"),
        ("deepseek_v3", "self_attn.fused_qkv_a_proj_with_mqa"),
    ],
)
def test_a_mixed_export_targets_the_fused_matrices(name, fused, checkpoint):
    job = planned(checkpoint(name, num_hidden_layers=3), "w4a16", per_module={"layers.0": "w8a16"})
    groups = config_of(job)["config_groups"].values()
    (own,) = (group["targets"] for group in groups if group["weights"]["num_bits"] == 8)
    assert covers(own, f"model.layers.0.{fused}")
    assert not covers(own, f"model.layers.1.{fused}")


def test_sglangs_name_for_a_prediction_layer_is_ignored(checkpoint, tmp_path):
    module, plain = "model.decoder.self_attn.o_proj", checkpoint("glm4_moe")
    source = edited(plain, tmp_path / "source", tiny.add_prediction_layer)
    assert covers(config_of(planned(source, "w4a16"))["ignore"], module)
    assert not covers(config_of(planned(plain, "w4a16"))["ignore"], module)


@pytest.mark.parametrize("quant", ["nvfp4", "fp8_static"])
def test_the_two_latents_have_scales_without_an_axis(quant, checkpoint, tmp_path):
    result = stages.run(checkpoint("deepseek_v3"), tmp_path, quant=quant, **SETTINGS)
    single = {name: x.shape for name, x in tiny.tensors(result.quantized).items() if x.numel() == 1}
    bare = {name.split(".")[4] for name, shape in single.items() if shape == ()}
    assert bare == {"q_a_proj", "kv_a_proj_with_mqa"}
    assert not [name for name, shape in single.items() if "_a_proj" in name and shape]
    again = stages.run(result.quantized, tmp_path / "again", quant=quant, **SETTINGS)
    assert tiny.tensors(again.quantized).keys() == tiny.tensors(result.quantized).keys()


@pytest.mark.parametrize("quant", ["w4a16", "mxfp4"])
def test_gpt_oss_experts_are_exported_as_vllm_names_them(quant, checkpoint, tmp_path):
    source = checkpoint("gpt_oss", "bfloat16")
    result = stages.run(source, tmp_path, quant=quant, **JUDGED)
    found, block = tiny.tensors(result.quantized), "model.layers.1.mlp.experts"

    own = {name.removeprefix(f"{block}.2.") for name in found if name.startswith(f"{block}.2.")}
    keys = ("weight_packed", "weight_scale", "bias")
    assert own == {f"{matrix}_{key}" for matrix in ("w13", "w2") for key in keys}
    assert not [name for name in found if "gate_up_proj" in name or "down_proj" in name]
    smoothed = tiny.tensors(result.model)
    assert torch.equal(found[f"{block}.2.w13_bias"], smoothed[f"{block}.gate_up_proj_bias"][2])
    form = planned(source, quant).selection.schemes[f"{block}.2.gate_proj"].weights.format
    values = form.unpack({key: found[f"{block}.2.w13_{key}"] for key in keys[:2]}).values()
    expected = smoothed[f"{block}.gate_up_proj"][2].T.float()
    assert ((values - expected).norm(dim=1) < 0.4 * expected.norm(dim=1)).all()
    assert divergence(result) < divergence(result, "quantized")


@pytest.mark.parametrize(
    ("name", "sizes", "quant", "message"),
    [
        ("llama", BLOCKS | {"intermediate_size": 384, "head_dim": 48}, "w4afp8", "192 inputs"),
        ("qwen2_moe", WIDE_EXPERTS | {"moe_intermediate_size": 128}, "w4afp8", "256 must divide"),
        ("gpt_oss", {}, "w4a16_asym", "only in MXFP4 or int4"),
    ],
)
def test_sizes_and_schemes_that_no_kernel_takes_are_refused(
    name, sizes, quant, message, checkpoint
):
    with pytest.raises(SmoothError, match=message):
        planned(checkpoint(name, **sizes), quant)


def as_export(job):
    return replace(job.engine_for("vllm", job.corpus), export=vllm_needs(job.selection))


@pytest.mark.parametrize(
    ("quant", "strict_on"),
    [("fp8_dynamic", [8.9, 9, 10]), ("nvfp4", [10]), ("w4a8", [8, 8.9, 9]), ("mxfp4a16", [])],
)
def test_the_served_check_is_strict_where_the_gpu_has_the_kernel(quant, strict_on, checkpoint):
    spec = as_export(planned(checkpoint(), quant))
    modes = {gpu: llm_environment(spec, gpu)["VLLM_STRICT_QUANT_SCHEME"] for gpu in (8, 8.9, 9, 10)}
    assert [gpu for gpu, mode in modes.items() if mode == "1"] == strict_on


def test_the_served_check_runs_the_printed_command_and_allows_no_missing_tensor(checkpoint):
    job = planned(checkpoint(), "w4a8")
    options = llm_options(as_export(job), job.config, 9)
    assert options["linear_backend"] == "humming"
    assert options["model_loader_extra_config"] == {"enable_weights_track": True}
    assert "VLLM_USE_DEEP_GEMM_E8M0" not in engine_environment(as_export(job), "127.0.0.1", "a")


def test_collectors_run_a_source_as_it_is_stored_and_see_every_token(checkpoint):
    job = planned(checkpoint(), "w4a16")
    spec = job.engine_for("vllm", job.corpus)
    found = engine_environment(spec, "127.0.0.1", "a")
    assert (found["VLLM_USE_DEEP_GEMM_E8M0"], found["VLLM_RESIDUAL_SP_MIN_TOKENS"]) == ("0", "0")
    assert [llm_environment(spec, gpu) for gpu in (9, 10)] == [{}, {"VLLM_USE_DEEP_GEMM": "0"}]


def test_an_nvfp4_source_gets_a_back_end_that_takes_its_experts(checkpoint, tmp_path):
    def back_end(source):
        job = stages.plan(source, engine="vllm")
        return llm_options(job.engine(), job.config, 9)["moe_backend"]

    source = checkpoint("qwen3_moe", "bfloat16")
    export = stages.run(source, tmp_path, quant="nvfp4_experts", **SETTINGS).quantized
    assert (back_end(source), back_end(export)) == ("triton", "marlin")


def test_the_head_of_a_kuberay_cluster_claims_no_gpu():
    cluster = yaml.safe_load((ROOT / "jobs/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    assert cluster["headGroupSpec"]["rayStartParams"]["num-gpus"] == "0"
