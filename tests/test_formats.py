"""Each format's numbers against the functions that a server runs on them, and its whole job."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.divergence import Judge
from ray_smooth.export.schemes import scheme_of
from ray_smooth.numbers.quantizers import fake_quantize
from ray_smooth.numbers.steps import DeepGemmPowers, Fp8UnderRowScale, PowersOfTwo, StepRule
from ray_smooth.rounding.steps import search_grid
from ray_smooth.settings.schema import compose
from tests import stages, tiny
from tests.marks import in_ci
from tests.test_evaluation import held_out
from tests.test_export import BLOCKS, OTHERWISE, figures, load_export
from tests.test_four_bits import JUDGED, divergence
from tests.test_quantized_sources import in_fp8

NEW = ["mxfp4", "mxfp4a16", "mxfp4_experts", "mxfp8", "w4a16_asym", "w8a16", "w4afp8"]
WIDE_EXPERTS = BLOCKS | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
WIDE_EXPERTS |= {"num_experts": 3, "head_dim": 64}
SEEDS = st.integers(0, 10_000)


def scheme(preset, routed=False, **settings):
    return scheme_of(compose({"quant": preset, **settings}).quant, routed=routed)


def uneven(seed, rows=16, columns=512):
    """Rows and groups of very different sizes, and a row of zeros."""
    torch.manual_seed(seed)
    sizes = torch.randn(rows, 1) * 3 + torch.randn(columns // 32).repeat_interleave(32)
    return (torch.randn(rows, columns) * sizes.exp()).index_fill(0, torch.tensor(0), 0)


def searched(w, form):
    top = w.abs().max() if form.has_one_range else None
    return form.nearest(w, top, search_grid(w, torch.ones(w.shape[1]), form, top))


@pytest.mark.parametrize("preset", ["mxfp4", "w4a16_asym"])
@given(SEEDS)
def test_the_plain_grid_is_that_of_compressed_tensors(preset, seed):
    w, form = uneven(seed)[1:], scheme(preset).weights.format
    arguments = preset_name_to_scheme(preset.upper(), ["Linear"]).weights
    steps, zeros = calculate_qparams(*w.view(len(w), -1, form.columns).aminmax(dim=-1), arguments)
    grid = form.plain_grid(w, None)
    torch.testing.assert_close(grid.step_OG, steps.float(), rtol=1e-6, atol=0)
    if form.zero_point:
        assert torch.equal(grid.zero_OG, zeros.float())


def test_mxfp4_activations_take_the_step_of_their_kernel():
    largest = torch.tensor([[3.0], [5.9], [6.0], [6.1], [6.9], [7.0]]).expand(-1, 32)
    dense, routed = (scheme("mxfp4", routed).activations.format for routed in (False, True))
    assert dense.plain_steps(largest, None).flatten().tolist() == [0.5, 1, 1, 2, 2, 2]
    assert routed.plain_steps(largest, None).flatten().tolist() == [0.5, 1, 1, 1, 1, 2]


@pytest.mark.slow
def test_mxfp8_activations_are_rounded_as_by_vllm():
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils

    x = uneven(0)
    expected = mxfp8_utils.dequant_mxfp8_to_bf16(*mxfp8_utils._mxfp8_e4m3_quantize_torch(x))
    assert torch.equal(fake_quantize(x, scheme("mxfp8").activations), expected.float())


def rounded_again(weight, scale):
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    weight, scale = weight.clone(), scale.clone()
    with torch.compiler.set_stance("force_eager"):
        requant_weight_ue8m0_inplace(weight, scale)
    return weight, scale


@pytest.mark.slow
@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_deepgemm_changes_no_byte_of_an_fp8_block_export(rounding, checkpoint, tmp_path):
    """Its source has other steps, and the user's group size is for other schemes."""
    source, _ = in_fp8(checkpoint("llama", "bfloat16", **BLOCKS), tmp_path / "source", (128, 128))
    settings = {"quant.rounding": rounding, "quant.group_size": 64, "export": True}
    export = stages.run(source, tmp_path / "out", quant="fp8_block", **settings).quantized

    def changed(tensors, end):
        pairs = [(x, tensors[name + end]) for name, x in tensors.items() if name + end in tensors]
        assert len(pairs) == 14
        return [
            not torch.equal(old.float(), new.float())
            for pair in pairs
            for old, new in zip(pair, rounded_again(*pair), strict=True)
        ]

    assert not any(changed(tiny.tensors(export), "_scale"))
    assert all(changed(tiny.tensors(source), "_scale_inv"))


@pytest.mark.slow
def test_deepgemm_changes_no_byte_of_blocks_that_are_nearly_zero_or_shrink_by_rounding():
    w = torch.rand(128, 512) * torch.tensor([0, 1e-7, 100, 1]).repeat_interleave(128)
    w[0, 256] = 225  # it is rounded to 224, for which half the step is enough
    form = scheme("fp8_block").weights.format
    rounded = form.nearest(w, None)
    stored = form.pack(rounded)
    assert torch.equal(form.unpack(stored).values(), rounded.values())
    weight, scale = rounded_again(stored["weight"], stored["weight_scale"])
    assert torch.equal(weight.float(), stored["weight"].float())
    assert torch.equal(scale, stored["weight_scale"])


@pytest.mark.slow
def test_marlin_takes_no_nvfp4_step_for_zero():
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    def zeroed(steps):
        found, _ = marlin_utils_fp4.nvfp4_marlin_process_scales(steps.float(), a_dtype=torch.half)
        return int((found.view(torch.uint8) == 0).sum())

    w, form = uneven(0), scheme("nvfp4").weights.format
    assert zeroed(form.pack(searched(w, form))["weight_scale"]) == 0
    assert zeroed(torch.arange(1, 9).byte().view(torch.float8_e4m3fn)[None]) == 7


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_loading_changes_no_step_of_w4afp8(seed, monkeypatch):
    from vllm.model_executor.layers.quantization.utils.quant_utils import convert_bf16_scales_to_fp8

    def per_token(x):
        step = x.float().amax(1, keepdim=True) / 448
        return (x / step).to(torch.float8_e4m3fn), step

    def as_loaded(form):
        form = replace(form, steps=form.steps.in_model(torch.bfloat16))
        stored = form.pack(searched(uneven(seed)[1:], form))["weight_scale"]
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "is_cuda", True)
            steps, rows = convert_bf16_scales_to_fp8(per_token, stored)
        return steps.float() * rows, stored.float()

    assert torch.equal(*as_loaded(scheme("w4afp8").weights.format))
    assert not torch.equal(*as_loaded(scheme("w4a16").weights.format))


@pytest.mark.parametrize("quant", in_ci(["mxfp4", "w4afp8"], [*NEW, "fp8_block"]))
@torch.no_grad()
def test_an_exported_mixture_has_the_divergence_of_its_evaluation(quant, checkpoint, tmp_path):
    source = checkpoint("qwen2_moe", **WIDE_EXPERTS)
    result = stages.run(source, tmp_path, quant=quant, **JUDGED | {"quant.rounding": "auto"})
    ids = held_out(stages.plan(source, **JUDGED))
    (found,) = Judge(source, None, {"text": ids})(result.quantized, False).values()
    assert found == pytest.approx(divergence(result), rel=0.05)
    assert found < 0.95 * divergence(result, "quantized")


@pytest.mark.parametrize("quant", OTHERWISE)
def test_transformers_agrees_but_for_what_it_computes_otherwise(
    quant, checkpoint, tmp_path, monkeypatch
):
    """It takes any float for a step in FP8, cuts MXFP4 up to 7, and keeps level x step exact."""
    monkeypatch.setattr(DeepGemmPowers, "plain", StepRule.plain)
    monkeypatch.setattr(DeepGemmPowers, "found_again", False)
    monkeypatch.setattr(Fp8UnderRowScale, "products", StepRule.products)
    plain = PowersOfTwo.plain
    monkeypatch.setattr(
        PowersOfTwo, "plain", lambda rule, *args: plain(replace(rule, doubles_from=1.75), *args)
    )
    source = checkpoint(**BLOCKS)
    result = stages.run(source, tmp_path, quant=quant, **JUDGED)
    found = figures(source, load_export(result.quantized), held_out(stages.plan(source, **JUDGED)))
    assert found["kl"] == pytest.approx(divergence(result), rel=0.05)
