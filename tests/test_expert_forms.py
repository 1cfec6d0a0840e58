"""Experts that are transposed, interleaved, biased, ungated, or given a weighted input."""

import re
import shutil

import numpy as np
import pytest
import torch
import transformers

from ray_smooth import SmoothError, SmoothQuantConfig
from ray_smooth.plan.spellings import ConfigNames
from tests import stages, tiny
from tests.marks import in_ci, slow_matrix
from tests.test_checkpoints import edit_json, edited
from tests.test_quantized_sources import decoded_copy, read_all

JUDGED = {"evaluate.samples": 4, "evaluate.length": 128, "evaluate.max_kl": 10.0}
JUDGED |= {"data.samples": 6}
FORMS = ["gpt_oss", "llama4_text", "gemma4_text-moe", "nemotron_h-latent"]


def transpose_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT.contiguous()


@pytest.fixture
def qwen3_vl(checkpoint, tmp_path):
    """Qwen3-VL's experts as they ship, which is transposed, and as transformers holds them."""
    saved = checkpoint("qwen3_vl_moe")
    other = edited(saved, tmp_path / "other", transpose_experts)
    shape = tiny.tensors(saved)["model.language_model.layers.0.mlp.experts.down_proj"].shape
    return (saved, other) if shape == (6, 96, 128) else (other, saved)


def test_transposed_experts_give_the_export_of_plain_ones(qwen3_vl, tmp_path):
    shipped, plain = (
        stages.run(source, tmp_path / str(n), export=True, quant="nvfp4_experts", **JUDGED)
        for n, source in enumerate(qwen3_vl)
    )

    smoothed = tiny.tensors(shipped.model)
    transpose_experts(smoothed)
    torch.testing.assert_close(smoothed, tiny.tensors(plain.model), rtol=1e-3, atol=0)
    found, expected = tiny.tensors(shipped.quantized), tiny.tensors(plain.quantized)
    assert {n: x.shape for n, x in found.items()} == {n: x.shape for n, x in expected.items()}
    for name in [name for name in found if name.endswith("weight_packed")]:
        assert (found[name] == expected[name]).float().mean() > 0.9, name
    quality = [result.summary["quality"]["smoothed"]["kl"] for result in (shipped, plain)]
    assert quality[0] == pytest.approx(quality[1], rel=0.05)


def hidden_of(model, layer, ids):
    """What each expert's down reads for its own tokens, as transformers' own code computes it."""
    block = model.model.layers[layer.index].get_submodule(layer.experts.module)
    down, seen = block.down_proj, {}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.bmm and args[1] is down:  # every token, as 0 unless it is routed there
                seen.update({n: x[x.any(1)] for n, x in enumerate(args[0])})
            elif func.__name__ in ("linear", "matmul") and args[1]._base is down:
                seen[args[1].storage_offset() // args[1].numel()] = args[0]
            return func(*args, **(kwargs or {}))

    with Watch():
        model(ids)
    return seen


@pytest.mark.parametrize("name", FORMS[1:])
@torch.no_grad()
def test_each_experts_statistics_are_those_of_its_own_class(name, checkpoint, tmp_path):
    job = stages.plan(checkpoint(name), **{"data.samples": 1})
    stats = stages.calibrate(job, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint(name), experts_implementation="eager"
    )
    ids = torch.tensor(job.corpus.chunks[0].streams["source"][0])[None]
    layer = next(layer for layer in job.layout.layers if layer.experts)

    seen = {n: x for n, x in hidden_of(model, layer, ids).items() if len(x)}

    assert len(seen) > 2
    for expert, hidden in seen.items():
        found = stats[f"{layer.experts.name}.{expert}.down_proj.input"]
        assert found.tokens == len(hidden)
        np.testing.assert_allclose(found.mean_square, hidden.square().mean(0), rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize("name", in_ci(FORMS[1:2], FORMS[1:]))
def test_four_bit_experts_gain_from_smoothing_and_rounding(name, checkpoint, tmp_path):
    result = stages.run(checkpoint(name), tmp_path, export=True, quant="nvfp4", **JUDGED)

    quality = result.summary["quality"]
    assert quality["smoothed"]["kl"] < 0.95 * quality["quantized"]["kl"]
    assert any(".experts.5.up_proj.weight_packed" in n for n in tiny.tensors(result.quantized))


def test_the_tiny_gpt_oss_reaches_its_clamp():
    clamped, free = (tiny.logits(tiny.build("gpt_oss", swiglu_limit=x)) for x in (7.0, 1e9))
    assert (clamped - free).abs().max() > 0.01


def test_gpt_oss_is_calibrated_without_a_look_inside_its_experts(checkpoint):
    job = stages.plan(checkpoint("gpt_oss"))
    assert [tap for tap in job.layout.taps if tap.expert is not None]
    assert not job.engine().gate_up_rows


@pytest.mark.parametrize(
    ("name", "ignore"),
    [
        *((name, []) for name in ("granitemoe", "llama4_text", "qwen3_5_moe")),
        *slow_matrix(
            *((name, []) for name in ("gemma4_text-moe", "mistral4", "qwen3_vl_moe", "nemotron_h"))
        ),
        ("llama4_text", ["*.experts"]),
    ],
)
def test_a_warning_says_when_transformers_would_miss_the_experts(
    name, ignore, checkpoint, tmp_path
):
    settings = {"quant": "fp8_dynamic", "quant.ignore": ignore, "data.samples": 1}
    result = stages.run(checkpoint(name), tmp_path, export=True, **settings)

    _, report = tiny.auto_class(stages.plan(checkpoint(name)).config).from_pretrained(
        result.quantized,
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )

    warned = any("with random values" in note for note in result.summary["notes"])
    assert warned == any(".experts." in key for key in report["missing_keys"])


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("gpt_oss", "model.layers.1.attn.o_proj"),
        ("gemma4_text-moe", "model.layers.1.self_attn.v_proj"),
    ],
)
def test_an_export_names_a_module_as_vllm_looks_it_up(name, module, checkpoint):
    def named(patterns):
        return any(re.match(one.removeprefix("re:"), module) for one in patterns)

    job = stages.plan(checkpoint(name))
    attention = [p for p in job.layout.projections if ".1.self_attn." in p.module]
    names = ConfigNames(job.layout, job.layout.projections)
    assert named(names.targets(attention))
    assert named(names.ignored(job.shapes, attention))
    assert not named(names.ignored(job.shapes, []))


def test_powers_of_two_lose_no_bit_through_a_squared_relu(checkpoint, tmp_path):
    source, config = checkpoint("nemotron_h"), SmoothQuantConfig(only_appliers=["relu_bridge"])
    stages.smooth(source, tmp_path, config, **{"search.power_of_two": True})

    before, after = tiny.tensors(source), tiny.tensors(tmp_path / "model")
    assert any("up_proj" in name for name in tiny.changed(before, after))
    for name, tensor in before.items():
        assert torch.equal(after[name].frexp().mantissa, tensor.frexp().mantissa), name


def test_a_squared_relu_takes_the_root_of_its_scale(checkpoint, tmp_path):
    config = SmoothQuantConfig(only_appliers=["relu_bridge"], alpha=0.5)
    job, _, scales = stages.smooth(checkpoint("nemotron_h"), tmp_path, config)

    mixer = f"{job.layout.layers[3].name}.mixer"
    before, after = tiny.tensors(checkpoint("nemotron_h")), tiny.tensors(tmp_path / "model")
    up, down = f"{mixer}.up_proj.weight", f"{mixer}.down_proj.weight"
    scale = scales[f"{mixer}:relu_bridge"]
    torch.testing.assert_close(after[up], before[up] / scale.sqrt()[:, None])
    torch.testing.assert_close(after[down], before[down] * scale)


@pytest.fixture
def mxfp4(checkpoint, tmp_path):
    """gpt-oss as it ships, with random levels and exponents."""
    random = torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [n for n in tensors if n.endswith(("gate_up_proj", "experts.down_proj"))]:
            count, inputs, outputs = tensors.pop(name).shape
            groups = count, outputs, inputs // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), generator=random).byte()
            tensors[f"{name}_scales"] = torch.randint(119, 123, groups, generator=random).byte()

    source = edited(checkpoint("gpt_oss", "bfloat16"), tmp_path / "source", pack)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    return source


def test_mxfp4_decodes_as_in_transformers_and_gives_that_result(mxfp4, checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        mxfp4, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert not tiny.changed(read_all(mxfp4), model.state_dict())
    copy = decoded_copy(checkpoint("gpt_oss", "bfloat16"), tmp_path / "copy", read_all(mxfp4))

    settings = JUDGED | {"export": True, "quant.ignore": ["*.experts"]}
    found, expected = (stages.run(m, tmp_path / f"{m.name}-out", **settings) for m in (mxfp4, copy))

    assert not tiny.changed(tiny.tensors(found.model), tiny.tensors(expected.model))
    assert not tiny.changed(tiny.tensors(found.quantized), tiny.tensors(expected.quantized))
    assert found.summary["quality"]["smoothed"] == expected.summary["quality"]["smoothed"]


SCALES = "model.layers.0.mlp.experts.down_proj_scales"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(SCALES), "down_proj_blocks is quantized, and the checkpoint lacks"),
        (lambda t: t.update({SCALES: t[SCALES].mT.contiguous()}), r"have the shape \(6, 2, 128\)"),
        (lambda t: t.update({SCALES: t[SCALES].float()}), "are F32"),
    ],
)
def test_mxfp4_with_wrong_scales_is_refused_while_planning(damage, message, mxfp4, tmp_path):
    assert stages.plan(mxfp4).plan.applied
    with pytest.raises(SmoothError, match=message):
        stages.plan(edited(mxfp4, tmp_path / "damaged", damage))


@pytest.mark.parametrize(
    ("name", "config", "settings", "message"),
    [
        ("gpt_oss", {}, {"export": True}, r"have biases.*quant\.ignore=\[\*\.experts\]"),
        ("gpt_oss", {"intermediate_size": 32}, {}, "The config disagrees"),
        ("llama4_text", {"num_experts_per_tok": 2}, {}, "one expert for each token"),
        ("llama4_text", {}, {"export": True, "quant": "fp8_block"}, "reorders the rows"),
        ("llama4_text", {}, {"export": True, "quant.ignore": ["layers.0"]}, "all its routed"),
        ("gemma4_text-shared-kv", {}, {"quant.kv_cache": "fp8"}, "Remove quant.kv_cache"),
    ],
)
def test_what_cannot_work_is_refused_while_planning(
    name, config, settings, message, checkpoint, tmp_path
):
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    assert stages.plan(source).plan.applied
    edit_json(source / "config.json", **config)
    with pytest.raises(SmoothError, match=message):
        stages.plan(source, **settings)
