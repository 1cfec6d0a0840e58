import subprocess
import sys

import pytest
import torch

from ray_smooth import GateError, SmoothError, SmoothQuantConfig, smooth_module
from tests import fairseq_like, tiny
from tests.command import ROOT


@pytest.mark.parametrize(
    ("options", "appliers"),
    [
        ({}, tiny.RELU - {"qk"}),
        ({"normalize_before": False}, {"vo", "relu_bridge"}),
        ({"activation": torch.nn.GELU()}, tiny.GELU - {"qk"}),
    ],
)
def test_fairseq_layers_get_the_folds_that_are_exact_for_them(options, appliers):
    model = fairseq_like.build(fairseq_like.LanguageModel, 2, **options)
    expected = model(tiny.token_ids(9))

    scales = smooth_module(model.train(), iter([tiny.token_ids(0), tiny.token_ids(1, (2, 9))]))

    assert {site.rpartition(":")[2] for site in scales} == appliers
    assert all(part.training for part in model.modules())
    torch.testing.assert_close(model.eval()(tiny.token_ids(9)), expected, atol=1e-4, rtol=1e-4)


def test_a_failure_in_the_last_layer_leaves_the_module_unchanged():
    def relu(x):  # by name only
        return torch.tanh(x)

    model = fairseq_like.build(fairseq_like.LanguageModel, 3)
    model.model.layers[2].activation_fn = relu
    before = tiny.snapshot(model)

    with pytest.raises(GateError, match=r"model\.layers\.2"):
        smooth_module(model, [tiny.token_ids()], SmoothQuantConfig(alpha=0.5))

    assert not tiny.changed(before, tiny.snapshot(model))
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_does_not_count(side):
    ids, config = tiny.token_ids(0, (1, 12)), SmoothQuantConfig(alpha=0.8)
    width = (30, 0) if side == "left" else (0, 30)
    padded = {
        "input_ids": torch.nn.functional.pad(ids, width, value=7),
        "attention_mask": torch.nn.functional.pad(torch.ones_like(ids), width),
    }
    plain = smooth_module(tiny.build("llama"), [ids], config)
    torch.testing.assert_close(
        smooth_module(tiny.build("llama"), [padded], config), plain, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("quant", ["int8_dynamic", "int8_static"])
def test_torchs_default_dtype_does_not_reach_the_scales(dtype, family, quant, request):
    first, second, batches = tiny.build(family), tiny.build(family), [tiny.token_ids()]
    expected = smooth_module(first, batches, settings={"quant": quant})
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    scales = smooth_module(second, batches, settings={"quant": quant})
    torch.testing.assert_close(scales, expected, rtol=0, atol=0)


def test_a_base_model_takes_patterns_with_the_prefix():
    scales = smooth_module(
        tiny.build("llama").model,
        [tiny.token_ids()],
        SmoothQuantConfig(include=["model.layers.1.mlp"]),
    )
    assert list(scales) == ["layers.1.mlp:ln_to_mlp", "layers.1.mlp:down"]


def test_a_fused_attention_kernel_is_set_aside_and_restored():
    model = tiny.build("llama")
    model.set_attn_implementation("flex_attention")
    assert (
        len(smooth_module(model, [tiny.token_ids()], SmoothQuantConfig(only_appliers=["qk"]))) == 2
    )
    assert model.config._attn_implementation == "flex_attention"


def shared_layers():
    model = tiny.build("llama")
    model.model.layers[1].mlp = model.model.layers[0].mlp
    return model


def with_nan():
    model = tiny.build("llama")
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.nan
    return model


@pytest.mark.parametrize(
    ("build", "batches", "message"),
    [
        (lambda: torch.nn.Linear(4, 4), [tiny.token_ids()], "Linear is not a transformers model"),
        (lambda: tiny.build("llama"), [], "batches is empty"),
        (lambda: tiny.build("llama"), ["some text"], "not a str"),
        (lambda: tiny.build("llama"), [tiny.token_ids(0, (64, 1))], "gate needs one sequence"),
        (shared_layers, [tiny.token_ids()], "is shared with another module"),
        (with_nan, [tiny.token_ids()], r"model\.layers\.1\.mlp\.up_proj\.weight holds a NaN"),
    ],
)
def test_what_cannot_be_smoothed_is_refused(build, batches, message):
    with pytest.raises(SmoothError, match=message):
        smooth_module(build(), batches)


def test_a_setting_of_the_cluster_job_is_refused():
    with pytest.raises(SmoothError, match="no setting engine"):
        smooth_module(tiny.build("llama"), [tiny.token_ids()], settings={"engine": "vllm"})


def test_it_needs_neither_ray_nor_hydra():
    code = (
        "import sys; from ray_smooth import smooth_module; print({'ray', 'hydra'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT) == "set()\n"
