"""Exports, loaded through transformers with compressed-tensors."""

import json
import math
import re
from dataclasses import replace
from functools import partial
from statistics import median_low

import pytest
import torch
import transformers
from compressed_tensors.compressors.nvfp4 import base as nvfp4
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils import match_name

from ray_smooth import GateError, SmoothError, SmoothQuantConfig
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.export.config import quantization_config
from ray_smooth.export.ranges import static_ranges
from ray_smooth.settings.schema import options
from ray_smooth.stats.store import read_manifest, save_stats
from tests import stages, tiny
from tests.marks import slow_matrix
from tests.test_checkpoints import edited, files
from tests.test_evaluation import held_out

EXPORT = {"export": True, "evaluate.samples": 4, "evaluate.length": 128}
# transformers computes otherwise than their kernels. test_formats.py has them.
OTHERWISE = ["fp8_block", "mxfp4", "w4afp8"]
PRESETS = [p for p in options("quant") if "experts" not in p and p not in OTHERWISE]
MIXED = {"*.self_attn": "int8_dynamic", "layers.1.mlp": "nvfp4", "layers.0.*.o_proj": None}
BLOCKS = {"intermediate_size": 256, "hidden_size": 256, "num_key_value_heads": 4}


def config_of(folder):
    return json.loads((folder / "quantized/config.json").read_text())["quantization_config"]


@torch.no_grad()
def figures(original, model, ids):
    expected, found = (each(ids).logits.log_softmax(-1) for each in (tiny.load(original), model))
    return {
        "kl": float((expected.exp() * (expected - found)).sum(-1).mean()),
        "perplexity": float(found[:, :-1].gather(2, ids[:, 1:, None]).mean().neg().exp()),
    }


def load_export(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = tiny.auto_class(config).from_pretrained(
        folder,
        dtype=torch.float32,
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    assert not [key for key in report["unexpected_keys"] if not re.search("experts|q_scale", key)]
    for name, weight in model.named_parameters():
        if name.endswith(".weight") and weight.dtype == torch.bfloat16:  # as NVFP4 is decoded
            weight.data = weight.data.float()
    return model


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(("llama", {"quant": preset}) for preset in PRESETS[::2]),
        *slow_matrix(*(("llama", {"quant": preset}) for preset in PRESETS[1::2])),
        ("llama", {"quant": "w4a16", "quant.per_module": MIXED}),
        ("llama", {"quant": "fp8_static", "quant.kv_cache": "fp8"}),
        ("llama", {"quant.ignore": ["layers.0.mlp", "*.o_proj", "lm_head"]}),
        ("llava", {"quant": "nvfp4a16", "quant.per_module": {"*.o_proj": "fp8_dynamic"}}),
        *slow_matrix(
            ("phi3", {"quant": "fp8_static"}),
            ("opt-post-norm", {"quant": "int8_static"}),
            ("llama", {"quant": "fp8_static", "quant.rounding": "gptq"}),
            ("llama", {"quant": "int8_static", "quant.rounding": "gptq"}),
            ("llama", {"quant": "w4a16", "quant.rounding": "nearest", "quant.group_size": 32}),
            ("llama-tied-biased", {}),
            ("phi3", {"quant": "nvfp4"}),
            ("llava", {}),
        ),
    ],
    ids=str,
)
def test_transformers_runs_an_export_as_the_evaluation_does(
    name, settings, checkpoint, tmp_path, monkeypatch
):
    if name == "llava":  # it loses so little that decoding NVFP4 to bfloat16 would add 3% to 6%
        exact = partial(nvfp4.unpack_fp4_from_uint8, dtype=torch.float32)
        monkeypatch.setattr(nvfp4, "unpack_fp4_from_uint8", exact)
    source = checkpoint(name, **BLOCKS if name == "llama" else {})
    job, _, _ = stages.smooth(source, tmp_path, **EXPORT, **settings)

    found = figures(source, load_export(tmp_path / "quantized"), held_out(job))
    expected = stages.evaluate(job, tmp_path)["smoothed"]
    # transformers decodes NVFP4 to bfloat16, which tips 4-bit activations to other levels.
    slack = 3 if settings.get("quant") == "nvfp4" else 1
    assert found["kl"] == pytest.approx(expected["kl"], rel=0.03 * slack)
    assert found["perplexity"] == pytest.approx(expected["perplexity"], rel=1e-3 * slack)


def round_experts_inputs(model, tensors, dynamic):
    """transformers restores the experts' weights, and leaves their activations as they are."""

    def rounded(x, scale):
        step = x.abs().amax(-1, keepdim=True) / 448 if dynamic else tensors[f"{scale}.input_scale"]
        return (x / step).clamp(-448, 448).to(torch.float8_e4m3fn).float() * step

    for name, experts in model.named_modules():
        if name.endswith(".experts"):
            experts.float().register_forward_pre_hook(
                lambda _, args, name=name: (rounded(args[0], f"{name}.0.gate_proj"), *args[1:])
            )
            experts._apply_gate = lambda x, name=name, apply=experts._apply_gate: rounded(
                apply(x), f"{name}.0.down_proj"
            )


@pytest.mark.parametrize(
    ("name", "quant"),
    [("qwen2_moe", "fp8_dynamic"), ("qwen3_moe", "fp8_static"), ("glm4_moe", "fp8_dynamic")],
)
def test_transformers_runs_an_exported_mixture_as_the_evaluation_does(
    name, quant, checkpoint, tmp_path
):
    job, _, _ = stages.smooth(checkpoint(name), tmp_path, quant=quant, **EXPORT)
    model = load_export(tmp_path / "quantized")
    round_experts_inputs(model, tiny.tensors(tmp_path / "quantized"), quant == "fp8_dynamic")

    found, expected = (
        figures(checkpoint(name), model, held_out(job)),
        stages.evaluate(job, tmp_path),
    )
    # transformers rounds the restored experts to bfloat16.
    assert found["kl"] == pytest.approx(expected["smoothed"]["kl"], rel=0.2)
    assert found["perplexity"] == pytest.approx(expected["smoothed"]["perplexity"], rel=3e-3)


@pytest.mark.parametrize(
    ("quant", "preset"),
    [
        ("int8_dynamic", "W8A8"),
        ("fp8_dynamic", "FP8_DYNAMIC"),
        ("fp8_static", "FP8"),
        ("fp8_block", "FP8_BLOCK"),
        ("w4a16", "W4A16"),
        ("w4a8", "W4A8"),
        ("nvfp4", "NVFP4"),
        ("nvfp4a16", "NVFP4A16"),
        *((preset, preset.upper()) for preset in ("mxfp4", "mxfp4a16", "mxfp8")),
        *((preset, preset.upper()) for preset in ("w4a16_asym", "w8a16", "w4afp8")),
    ],
)
def test_the_config_is_the_librarys_own_preset(quant, preset, checkpoint):
    job = stages.plan(checkpoint(**BLOCKS), quant=quant, export=True)
    config = quantization_config(job.selection, job.layout, job.shapes)
    (ours,) = QuantizationConfig.model_validate(config).config_groups.values()
    theirs = preset_name_to_scheme(preset, ["Linear"])
    for side in ("weights", "input_activations"):
        found, expected = (getattr(scheme, side) for scheme in (ours, theirs))
        assert (found and found.model_dump(exclude={"observer"})) == (
            expected and expected.model_dump(exclude={"observer"})
        )


def test_weights_come_from_the_float32_product_and_shards_keep_their_names(tmp_path):
    source = tiny.save(tiny.build("llama").bfloat16(), tmp_path / "source", max_shard_size="200KB")
    config = SmoothQuantConfig(only_appliers=["down"], alpha=0.5)
    _, _, scales = stages.smooth(source, tmp_path, config, export=True)

    name, found = "model.layers.1.mlp.down_proj.weight", tiny.tensors(tmp_path / "quantized")
    product = tiny.tensors(source)[name].float() * scales["model.layers.1.mlp:down"]
    step = product.abs().amax(1, keepdim=True) / 127.5
    assert torch.equal(found[f"{name}_scale"], step)
    assert torch.equal(found[name], (product / step).round().clamp(-128, 127).to(torch.int8))
    assert files(tmp_path / "quantized") == files(source) | {"README.md"}
    index = json.loads((tmp_path / "quantized/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == found.keys()


def test_static_scales_are_the_smoothed_models_ranges_and_shared_as_vllm_needs(
    checkpoint, tmp_path
):
    settings = {"quant": "fp8_static", "quant.kv_cache": "fp8", "export": True}
    stages.smooth(checkpoint("granitemoe"), tmp_path, SmoothQuantConfig(alpha=0.5), **settings)
    stats = stages.calibrate(stages.plan(tmp_path / "model"), tmp_path / "again")
    found = {
        k.removeprefix("model.layers.1."): v
        for k, v in tiny.tensors(tmp_path / "quantized").items()
    }

    moe = "block_sparse_moe"
    every = [f"{moe}.experts.{expert}.down_proj.input" for expert in range(6)]
    for cached in "qkv":
        top = stats[f"model.layers.1.self_attn.{cached}"].absmax.max()
        assert found[f"self_attn.{cached}_scale"].item() == pytest.approx(top / 448, rel=1e-3)
    for scale, taps in {
        "self_attn.v_proj.input_scale": ["self_attn.q_proj.input"],
        "self_attn.o_proj.input_scale": ["self_attn.o_proj.input"],
        f"{moe}.experts.4.up_proj.input_scale": [f"{moe}.input"],
        f"{moe}.experts.4.down_proj.input_scale": every,
    }.items():
        seen = [stats[f"model.layers.1.{tap}"] for tap in taps]
        top = max(one.absmax.max() for one in seen)
        typical = median_low(median_low(one.later_mean_square**0.5) for one in seen)
        expected = min(max(top, 2048 * typical), 32 * top)
        assert found[scale].item() == pytest.approx(expected / 448, rel=1e-3), scale
    for fused in (
        [f"self_attn.{x}" for x in "qkv"],
        [f"{moe}.experts.2.{x}" for x in ("gate", "up")],
    ):
        assert len({found[f"{name}_proj.weight_scale"].item() for name in fused}) == 1
        assert max(found[f"{name}_proj.weight"].float().abs().max() for name in fused) == 448


@pytest.mark.parametrize(("spike", "least", "most"), [(0, 32, 32), (200, 8, 12), (10**4, 1, 1)])
def test_static_fp8_gets_the_headroom_that_costs_no_precision(
    spike, least, most, checkpoint, tmp_path
):
    job, tap = stages.plan(checkpoint(), quant="fp8_static"), "model.layers.1.mlp.down_proj.input"
    stats = dict(stages.calibrate(job, tmp_path))
    x = torch.randn(4096, len(stats[tap].absmax), generator=torch.Generator().manual_seed(0))
    absmax, squares = x.abs().amax(0).numpy(), x.square().mean(0).numpy()
    absmax[0] += spike
    stats[tap] = replace(stats[tap], absmax=absmax, later_mean_square=squares)
    save_stats(tmp_path / "stats", stats, read_manifest(tmp_path / "stats").model_dump())

    found = static_ranges(job.selection, tmp_path / "stats", Folds())[tap]

    def noise(top):
        return ((x * 448 / top).to(torch.float8_e4m3fn).float() * top / 448 - x).square().mean()

    assert least <= found / float(absmax.max()) <= most
    assert noise(found) < 1.03 * noise(float(absmax.max()))
    aligned = static_ranges(job.selection, tmp_path / "stats", Folds(), {tap})[tap]
    assert math.log2(aligned / 448).is_integer()
    assert max(absmax.max(), found / 1.42) <= aligned < max(2 * absmax.max(), found * 1.42)


def test_only_the_inputs_of_aligned_scales_get_steps_that_are_powers_of_two(checkpoint, tmp_path):
    stages.smooth(checkpoint(), tmp_path, quant="fp8_static", export=True)

    winners = json.loads((tmp_path / "search.json").read_text())["sites"]
    steps = tiny.tensors(tmp_path / "quantized")
    expected = {
        site.taps[-1] + "_scale": winners[site.name].get("aligned", False)
        for site in stages.plan(checkpoint(), quant="fp8_static").sites
    }
    assert set(expected.values()) == {True, False}
    assert {name: math.log2(steps[name].item()).is_integer() for name in expected} == expected


def test_routers_heads_and_layers_that_never_run_stay_unquantized(checkpoint, tmp_path):
    source = edited(checkpoint("hy_v3", "bfloat16"), tmp_path / "source", tiny.add_prediction_layer)
    stages.smooth(source, tmp_path, export=True, **{"quant.ignore": ["layers.2.mlp.experts"]})

    found, smoothed = (tiny.tensors(tmp_path / folder) for folder in ("quantized", "model"))
    ignore = config_of(tmp_path)["ignore"]
    plain = {
        name for name, tensor in found.items() if tensor.dtype != torch.int8 and name in smoothed
    }
    assert not tiny.changed(*({name: each[name] for name in plain} for each in (found, smoothed)))
    for name, tensor in smoothed.items():
        if tensor.dim() == 2:
            expected = any(
                word in name
                for word in ("embed", "lm_head", "router", "layers.3.", "2.mlp.experts")
            )
            assert (name in plain) == expected, name
            assert (
                any(match_name(name.removesuffix(".weight"), entry) for entry in ignore) == expected
            ), name
    assert any(
        match_name("model.layers.1.mlp.gate", entry) for entry in ignore
    )  # as loaders name it


def test_ignored_experts_keep_their_stacked_tensors(checkpoint, tmp_path):
    stages.smooth(
        checkpoint("granitemoe"), tmp_path, export=True, **{"quant.ignore": ["*.0.*.experts"]}
    )
    name = "model.layers.0.block_sparse_moe.input_linear.weight"
    found, smoothed = (tiny.tensors(tmp_path / folder) for folder in ("quantized", "model"))
    assert torch.equal(found[name], smoothed[name])
    assert name.replace(".0.", ".1.") not in found


def test_an_export_damaged_on_disk_fails_the_gate(checkpoint, tmp_path):
    class Damaging(stages.InProcess):
        def before(self, task):
            if task.name.startswith("verify quantized"):
                target = task.args[0]
                with (target.folder / "model.safetensors").open("r+b") as file:
                    file.seek(target.entries["model.layers.1.mlp.up_proj.weight_scale"].start)
                    file.write(b"\1\2")

    with pytest.raises(GateError, match=r"up_proj\.weight_scale, as written to quantized/"):
        stages.run(checkpoint(), tmp_path, workers=Damaging(), export=True)
    assert not list(tmp_path.rglob("config.json"))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (
            "qwen3_moe",
            {"quant": "int8_static"},
            "cannot load experts with int8 activations per tensor",
        ),
        (
            "llama",
            {"quant": "fp8_static", "calibrate.down": False},
            r"not observed, such as .*down_proj",
        ),
        (
            "llama",
            {"quant.kv_cache": "fp8", "calibrate.attention": False},
            r"such as .*self_attn\.q\.",
        ),
        ("llama", {"quant.weights.type": "fp8"}, "vLLM cannot load int8 activations"),
        ("llama", {"quant": "fp8_block"}, "192 inputs, which vLLM cannot cut"),
        ("llama", {"quant.ignore": ["*.k_proj"]}, "which vLLM runs as one"),
        ("mixtral", {"quant.ignore": ["*.experts.3"]}, "which vLLM runs as one"),
        ("llama", {"quant.ignore": ["*.mpl"]}, "matches no module"),
        ("llama", {"quant.ignore": ["*"]}, "nothing to quantize"),
        ("gpt2", {}, "transposed weights"),
        ("llama", {"quant": "w4a16"}, r"down_proj has 192 inputs.*Set quant\.group_size=64\."),
        ("llama", {"quant": "w4a8", "quant.group_size": 16}, r"Set quant\.group_size=32\."),
        ("llama", {"quant": "nvfp4", "calibrate.down": False}, "not observed"),
        ("llama", {"quant": "nvfp4_experts"}, "no routed experts. Use quant=nvfp4"),
        (
            "llama",
            {"quant": "fp8_dynamic", "quant.activations": None},
            "vLLM cannot load fp8 weights",
        ),
        ("llama", {"quant.weights.type": "int4"}, "int4 needs the granularity group"),
        ("llama", {"quant.per_module": {"*.k_proj": "w4a16"}}, "tells apart .* runs as one"),
        ("mixtral", {"quant.per_module": {"*.w2": "nvfp4"}}, "tells apart .* runs as one"),
        ("llama", {"quant.per_module": {"*.mpl": "nvfp4"}}, "per_module: .*matches no module"),
        ("llama", {"quant.per_module": {"*.mlp": "fp4"}}, "choose from .*nvfp4"),
        ("llama", {"quant.per_module": {"norm": "nvfp4"}}, "nothing that is quantized"),
        ("llama", {"quant.per_module": {"*": None}}, "per_module leaves nothing"),
        (
            "mixtral",
            {"quant": "fp8_block", "quant.ignore": ["*.experts"]},
            "64 outputs, so its blocks",
        ),
    ],
)
def test_what_vllm_could_not_load_is_refused_while_planning(name, settings, message, checkpoint):
    with pytest.raises(SmoothError, match=message):
        stages.plan(checkpoint(name), export=True, **settings)
