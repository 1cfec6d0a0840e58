"""The maths of four bits: levels, searched steps and GPTQ, each against a plain form of it."""

from dataclasses import replace
from operator import itemgetter

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from hypothesis import given
from hypothesis import strategies as st

from ray_smooth.export.schemes import scheme_of
from ray_smooth.numbers.formats import Grid
from ray_smooth.numbers.quantizers import Quantizer, fake_quantize
from ray_smooth.numbers.steps import global_scale
from ray_smooth.rounding import choosing, gptq, outputs
from ray_smooth.rounding.damping import hessian
from ray_smooth.rounding.steps import search_grid
from ray_smooth.settings.schema import compose
from ray_smooth.smoothing.problem import Rows
from ray_smooth.utils.gram import gram
from tests.device import DEVICE

INT4, NVFP4 = Quantizer("int4", "group", 16), Quantizer("nvfp4", "group", 16)
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SEEDS = st.integers(0, 10_000)


def test_fp4_takes_the_nearest_level_and_ties_go_to_even_codes():
    x = torch.linspace(-8, 8, 10_007)
    expected = FP4[(x.abs()[:, None] - FP4).abs().argmin(1)].copysign(x)
    assert torch.equal(NVFP4.levels.nearest(x.to(DEVICE, copy=True)).cpu(), expected)
    ties = NVFP4.levels.nearest((FP4[1:] + FP4[:-1]) / 2)
    assert ties.tolist() == [0, 1, 1, 2, 2, 4, 4]


def test_fp8_takes_the_level_that_torchs_cast_does():
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()  # with all the ties
    x = torch.cat([x, x.nextafter(2 * x), x.nextafter(0 * x)])
    x = x[~x.isnan()]
    expected = x.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(Quantizer("fp8", "tensor").levels.nearest(x.to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize(("quantizer", "preset"), [(INT4, "W4A16"), (NVFP4, "NVFP4")])
def test_plain_steps_are_those_of_compressed_tensors(quantizer, preset):
    w = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    scale = global_scale(w.abs().max()) if quantizer == NVFP4 else None
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights
    expected, _ = calculate_qparams(*w.view(8, 4, 16).aminmax(dim=-1), arguments, scale)
    torch.testing.assert_close(quantizer.format.plain_steps(w, None), expected / (scale or 1))


def layer(seed, tokens=512, width=176, decades=2):
    """Weights, and correlated inputs whose channels differ in size by so many powers of ten."""
    torch.manual_seed(seed)
    mixing = torch.randn(12, width)
    x = (torch.randn(2 * tokens, 12) @ mixing + torch.randn(2 * tokens, width)) * 10 ** (
        decades * torch.rand(width)
    )
    return torch.randn(24, width).to(DEVICE), *x.to(DEVICE).chunk(2)


def factors_and_h(x, group=None, energy=None):
    energy = x.square().mean(0) if energy is None else energy
    correlations, energy = hessian(Rows(x[None], x.new_ones(1, len(x))), energy[None])
    h = correlations[0] * energy[0].sqrt().outer(energy[0].sqrt())
    return gptq.Factors.of(correlations, energy, group), h


def rounded(w, x, quantizer, energy=None):
    (factors, h), steps = factors_and_h(x, energy=energy), quantizer.format.plain_steps(w, None)
    found = gptq.compensate(w[None], Grid(steps[None]), factors, quantizer.format)
    return found[0], steps.repeat_interleave(16, 1), h


@pytest.mark.parametrize("quantizer", [INT4, NVFP4], ids=lambda q: q.type)
@given(SEEDS)
def test_the_first_pass_is_the_textbooks_gptq(quantizer, seed):
    w, x, _ = layer(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gptq, "_REFINEMENTS", 0)
        found, steps, h = rounded(w, x, quantizer)

    order = h.diagonal().argsort(descending=True)
    factor = torch.linalg.cholesky(h[order][:, order].double().inverse(), upper=True)
    expected = w[:, order].double()
    for j, step in enumerate(steps[:, order].T):
        level = quantizer.levels.nearest((expected[:, j] / step).float())
        expected -= (expected[:, j] - level * step).outer(factor[j] / factor[j, j])
    same_rows = torch.isclose(found[:, order].double(), expected, atol=1e-4).all(1)
    assert same_rows.sum() >= len(w) - 1  # a near tie may tip one


@pytest.mark.parametrize("quantizer", [INT4, NVFP4], ids=lambda q: q.type)
@given(SEEDS)
def test_gptq_beats_nearest_on_unseen_rows_and_refining_never_hurts(quantizer, seed):
    w, x, unseen = layer(seed)
    found, steps, h = rounded(w, x, quantizer)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gptq, "_REFINEMENTS", 0)
        once = rounded(w, x, quantizer)[0]

    torch.testing.assert_close(quantizer.levels.nearest(found / steps) * steps, found)
    errors = [(unseen @ (q - w).T).square().sum() for q in (found, fake_quantize(w, quantizer))]
    assert errors[0] < 0.8 * errors[1]
    refined, first = (((q - w) @ h * (q - w)).sum(1) for q in (found, once))
    assert (refined <= first * 1.0001).all()


def test_fewer_rows_fall_back_smoothly_to_nearest():
    w, x, unseen = layer(0)
    nearest, energy = fake_quantize(w, INT4), x.square().mean(0)
    results = [rounded(w, x[:count], INT4, energy)[0] for count in (0, 1, 8, 64, 512)]
    moved = [float((~torch.isclose(q, nearest, atol=1e-5)).float().mean()) for q in results]
    errors = [float((unseen @ (q - w).T).square().sum()) for q in results]
    assert moved[0] == 0
    assert moved == sorted(moved)
    assert max(errors) < 1.05 * errors[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preset", ["w4a16", "w4a16_asym", "w4afp8", "nvfp4", "mxfp4"])
@given(SEEDS)
def test_searched_steps_lower_the_error_and_are_stored_exactly(preset, dtype, seed):
    scheme = scheme_of(compose({"quant": preset, "quant.group_size": 32}).quant)
    (w, x, _), quantizer = layer(seed, width=512 if preset == "w4afp8" else 192), scheme.weights
    form = replace(quantizer.format, steps=quantizer.format.steps.in_model(dtype))
    w[0], w[1], w[2, 3] = 0, w[1] * 1e-9, 40
    energy, top = x.square().mean(0), w.abs().max() if preset == "nvfp4" else None

    found = form.nearest(w, top, search_grid(w, energy, form, top))

    stored = form.pack(found)
    assert torch.equal(form.unpack(stored).values(), found.values())
    described = {key: (spec.dtype, spec.shape) for key, spec in form.describe(*w.shape).items()}
    assert {key: (x.dtype, x.shape) for key, x in stored.items()} == described
    errors = [
        ((q - w).square() @ energy)[3:].sum()
        for q in (form.computed(found), fake_quantize(w, quantizer))
    ]
    assert (
        errors[0] < (0.999 if preset == "mxfp4" else 0.97) * errors[1]
    )  # few steps to choose from


def with_chosen_steps(w, x, form):
    """The rounded matrix, its grid, and the H that GPTQ had."""
    top = w.abs().max().expand(1, len(w)) if form.has_one_range else None
    factors, h = factors_and_h(x, form.columns)
    found, grid = choosing.compensate(w[None], top, factors, form)
    return found[0], grid.map(itemgetter(0)), h


@pytest.mark.parametrize("preset", ["w4a16", "w4a16_asym", "w4a8", "nvfp4"])
@pytest.mark.parametrize("seed", range(3))
def test_steps_chosen_inside_gptq_lose_less_and_are_stored_exactly(preset, seed):
    form = scheme_of(compose({"quant": preset, "quant.group_size": 32}).quant).weights.format
    w, x, _ = layer(seed, width=192, decades=0.3)  # as after smoothing
    top = w.abs().max() if form.has_one_range else None

    found, grid, h = with_chosen_steps(w, x, form)

    torch.testing.assert_close(
        form.unpack(form.pack(form.nearest(found, top, grid))).values(), found
    )
    assert bool((grid.step_OG < 0).any()) == (preset == "w4a16")
    energy = x.square().mean(0)
    before = search_grid(w, energy, form, top).map(lambda x_OG: x_OG[None])
    factors, _ = factors_and_h(x, form.columns)  # in the same order
    fixed = gptq.compensate(w[None], before, factors, form)[0]
    losses = [((q - w) @ h * (q - w)).sum() for q in (found, fixed)]
    assert losses[0] < (0.9 if preset == "w4a16" else 1.0) * losses[1]


def test_a_signed_step_gives_a_groups_largest_weight_the_eighth_level():
    form = scheme_of(compose({"quant": "w4a16", "quant.group_size": 32}).quant).weights.format
    w = torch.randint(-7, 8, (6, 32), generator=torch.Generator().manual_seed(0)).float()
    w[:, 0] = torch.tensor([8.0, -8.0]).repeat(3)
    found, grid, _ = with_chosen_steps(w, torch.eye(32), form)
    assert form.nearest(found, None, grid).levels_OGc[:, 0, 0].tolist() == [-8] * 6


@given(SEEDS)
def test_each_block_of_rows_gets_the_best_target_given_the_errors_before_it(seed):
    torch.manual_seed(seed)
    g, w, calls = (
        torch.randn(200, 4) @ torch.randn(4, 18) + torch.randn(200, 18),
        torch.randn(18, 5),
        [],
    )

    def round_rows(target, rows):
        calls.append((target[0], rows[0]))
        return target.round(), Grid(rows[..., None].float())

    found, grid = outputs.in_blocks(w[None], outputs.factors_of((g.T @ g)[None]), round_rows)

    assert grid.step_OG.flatten().tolist() == list(range(18))
    damped = g.T @ g + 0.5 * (g.T @ g).diagonal().diag()
    order = torch.cat([rows for _, rows in calls])
    assert torch.equal(order, damped.diagonal().argsort(descending=True))
    for number, (target, rows) in enumerate(calls):
        done, free = order[: 3 * number], order[3 * number :]
        move = damped[free][:, free].inverse() @ damped[free][:, done] @ (w - found[0])[done]
        torch.testing.assert_close(target, w[rows] + move[:3], atol=1e-4, rtol=0)


@given(SEEDS)
def test_h_is_damped_by_its_effective_rows_but_hardly_for_what_first_tokens_share(seed):
    _, later, others = layer(seed, tokens=64, width=24, decades=1)
    first, weight = 30 * others[0] + others[1:5], torch.rand(64, device=DEVICE) + 0.1
    x, weights = torch.cat([first, later]), torch.cat([weight.new_full((4,), 0.3), weight])
    h = x.T * weights @ x

    correlations, energy = hessian(Rows(x[None], weights[None]), h.diagonal()[None], firsts=4)

    pairs = [first[i] * first[j] for i in range(4) for j in range(4) if i != j]
    shared = (4 * 0.3 * sum(pairs) / len(pairs)).clamp(min=0)
    damping = 0.4 + 0.5 * 24 * weight.square().sum() / weight.sum() ** 2
    expected = h + damping * (h.diagonal() - 0.98 * shared).diag()
    size = expected.diagonal().sqrt()
    torch.testing.assert_close(energy[0].sqrt(), size)
    torch.testing.assert_close(correlations[0], expected / size.outer(size))


@pytest.mark.parametrize("size", [1e-22, 1e-24, 1e-28])
def test_a_channel_that_is_all_but_dead_spoils_no_other(size):
    w, x, _ = layer(0, decades=0.3)
    energy, faint, dead = x.square().mean(0), x.clone(), x.clone()
    faint[:, 3] *= size
    dead[:, 3] = 0

    found, expected = (rounded(w, one, INT4, energy)[0] - w for one in (faint, dead))

    assert (dead @ found.T).norm().item() == pytest.approx((dead @ expected.T).norm().item(), 0.02)


def test_gptq_spares_another_first_token_that_is_like_those_it_saw():
    w, later, _ = layer(0, width=192, decades=0.3)
    first = (
        10 * later[0].sign() * later[1].abs() ** 3 * (1 + 0.002 * torch.randn(9, 192).to(DEVICE))
    )
    x, grid = torch.cat([first[:8], later]), INT4.format.plain_grid(w[None], None)

    def error(firsts):
        h = hessian(Rows(x[None], x.new_ones(1, len(x))), x.square().mean(0)[None], firsts)
        found = gptq.compensate(w[None], grid, gptq.Factors.of(*h), INT4.format)[0]
        return ((found - w) @ first[8]).square().sum()

    assert error(firsts=8) < 0.2 * error(firsts=0)


@pytest.mark.parametrize("shape", [(5, 1), (0, 7), (9, 192), (2, 9, 193), (3, 1700)], ids=str)
def test_gram_is_the_plain_product(shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    torch.testing.assert_close(gram(x), x.mT @ x)
