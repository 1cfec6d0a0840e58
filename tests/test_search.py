"""The search on made-up sites, judged by arithmetic written out here."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from ray_smooth.export.schemes import scheme_of
from ray_smooth.numbers.quantizers import KV_CACHE, fake_quantize
from ray_smooth.plan.policy import PlannedSite
from ray_smooth.plan.site import Address, Layer, Rope, Site, Slice, Span, Tap, Ties
from ray_smooth.settings.schema import compose, options
from ray_smooth.smoothing.activations import SearchData
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.stats.rows import Sample
from ray_smooth.stats.table import TapStats
from tests.device import DEVICE

C, TOKENS, SAMPLED = 64, 4096, 768
SEEDS = st.integers(0, 10**6)
MODES = st.sampled_from(["solve", "grid", "act_first"])
INT8 = [
    {"quant.activations.granularity": a, "quant.weights.granularity": w, "quant.group_size": 24}
    for a in ("token", "group", "tensor")
    for w in ("channel", "group", "block", "tensor")
]
SCHEMES = st.sampled_from(INT8 + [{"quant": preset} for preset in options("quant")])


@dataclass
class Case:
    x: torch.Tensor  # the search sees the first SAMPLED rows, and statistics of all
    sink: torch.Tensor
    source: torch.Tensor
    ties: Ties | None = None
    q: torch.Tensor | None = None


def make_case(seed, outliers=1.0, dead=0, spikes=0, ties=None):
    random = torch.Generator().manual_seed(seed)
    normal = lambda *shape: torch.randn(*shape, generator=random)  # noqa: E731
    x = normal(TOKENS, C) * (outliers * normal(C)).exp()
    sink = normal(48, C) * (0.5 * outliers * normal(C)).exp()
    channels = torch.randperm(C, generator=random)
    x[:, channels[:dead]] = 0
    sink[:, channels[dead : dead + dead // 8]] = 0
    for index in range(spikes):
        x[-1 - index, channels[-1 - index]] = 200 * x.std()
    return Case(x, sink, normal(ties.groups * ties.head_dim if ties else C, 32), ties)


def statistics(x):
    top, square = x.abs().amax(0).numpy(), x.square().mean(0).numpy()
    return TapStats(
        tokens=len(x),
        sequences=0,
        absmax=top,
        clipped=top,
        ema=np.sqrt(top),
        mean_square=square,
        later_absmax=top,
        later_mean_square=square,
    )


def search(cases, alpha=None, dtype=torch.float32, from_norm=False, **given):
    applied, taps, seen, tensors = [], {}, {}, {}
    for index, case in enumerate(cases):
        layer = Layer(f"layers.{index}", "layers", index, ())
        own = {f"q{index}": case.q, f"x{index}": case.x}
        own = {name: x for name, x in own.items() if x is not None}
        seen |= own
        for name, x in own.items():
            taps[name] = Tap(
                name, "down", layer, x.shape[1], (), None, "source", Address("", "input"), None
            )
        tensors |= {f"up{index}": case.source.to(dtype), f"down{index}": case.sink.to(dtype)}
        source = Slice("up", f"up{index}", -2, Span(0, len(case.source)))
        if from_norm:
            tensors[f"up{index}"] = torch.ones(C, dtype=dtype)
            source = Slice("norm", f"up{index}", None, Span(0, C))
        sink = Slice("down", f"down{index}", -1, Span(0, C))
        site = Site(str(index), "down", layer, (source,), (sink,), tuple(own), case.ties)
        applied.append(PlannedSite(site, alpha, "", ""))

    def rows(tap, limit):
        return Sample(seen[tap.name][:0], seen[tap.name][: min(limit, SAMPLED)])

    stats = {name: statistics(x) for name, x in seen.items()}
    data = SearchData(taps, stats, rows, tensors.__getitem__, DEVICE)
    shapes, chosen = {name: tuple(t.shape) for name, t in tensors.items()}, compose(given)
    return search_sites(
        applied, data, shapes, chosen.search, defaultdict(lambda: scheme_of(chosen.quant))
    )


def scale_of(case, **given):
    return torch.from_numpy(search([case], **given)[0].scale)


def unseen_error(case, scale, **given):
    scheme = scheme_of(compose(given).quant)
    x = case.x[SAMPLED:]
    top = (case.x / scale).abs().max() if scheme.needs_range else None
    inputs = fake_quantize(x / scale, scheme.activations, top) if scheme.activations else x / scale
    rounded = inputs @ fake_quantize(case.sink * scale, scheme.weights).T
    error = (rounded - x @ case.sink.T).square().sum()
    if scheme.weights.rows != 1:  # the source's rows share steps, so its error counts too
        source = case.source / scale[:, None]
        share = (fake_quantize(source, scheme.weights) - source).square().sum(
            1
        ) / source.square().sum(1)
        error += (share * x.square().sum(0) * case.sink.square().sum(0)).sum()
    return error


def normalized(scale):
    return scale / scale.log().mean().exp()


@settings(max_examples=120)
@example(0, "solve", INT8[1], 0, 40, 1)  # dead channels take no noise from a spike's wide step
@given(
    SEEDS,
    MODES,
    SCHEMES,
    st.sampled_from([0, 0.3, 1.5]),
    st.sampled_from([0, 3, 40]),
    st.integers(0, 3),
)
def test_no_search_is_worse_than_no_smoothing_on_unseen_rows(
    seed, mode, scheme, outliers, dead, spikes
):
    case = make_case(seed, outliers, dead, spikes)
    scale = scale_of(case, search=mode, **scheme)
    assert unseen_error(case, scale, **scheme) <= 1.02 * unseen_error(case, torch.ones(C), **scheme)


@settings(max_examples=80)
@given(
    SEEDS,
    MODES | st.just("fixed"),
    SCHEMES,
    st.sampled_from(
        [None, Ties(2, 8), Ties(1, 16), Ties(2, 16, Rope(16)), Ties(2, 16, Rope(8, True))]
    ),
    st.sampled_from([0, 40, C]),
    st.sampled_from([1e-12, 1, 1e12]),
    st.booleans(),
)
def test_every_scale_is_finite_and_positive_and_keeps_its_ties(
    seed, mode, scheme, ties, dead, size, power_of_two
):
    case = make_case(seed, 3, dead, 1, ties)
    case.x *= size
    if ties and ties.rope:
        case = replace(case, q=case.x.flip(0), x=case.x[:, :32])
    scale = scale_of(case, search=mode, **scheme, **{"search.power_of_two": power_of_two})

    assert scale.shape == (len(case.source),)  # heads of one group cannot differ
    assert scale.isfinite().all()
    assert (scale > 0).all()
    if power_of_two:
        assert (scale.frexp().mantissa == 0.5).all()
    if ties and ties.rope:
        heads = scale.view(2, 16)
        pairs = (heads[:, 0:8:2], heads[:, 1:8:2]) if ties.rope.neighbours else heads.split(8, 1)
        assert torch.equal(*pairs)


@pytest.mark.parametrize("scheme", INT8, ids=lambda scheme: "-".join(map(str, scheme.values())))
def test_the_solver_beats_the_best_alpha_on_every_integer_scheme(scheme):
    cases = [make_case(seed, 1.0) for seed in range(6)]
    errors = {}
    for mode in ("solve", "grid"):
        results = search(cases, search=mode, **scheme)
        ratios = [
            unseen_error(case, torch.from_numpy(result.scale), **scheme)
            / unseen_error(case, torch.ones(C), **scheme)
            for case, result in zip(cases, results, strict=True)
        ]
        errors[mode] = torch.stack(ratios).mean()
    assert errors["solve"] < errors["grid"] < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_static_range_leaves_quiet_channels_more_room_where_the_tails_are_heavy(seed):
    light = make_case(seed)
    top = light.x.abs().amax(0)
    heavy = replace(light, x=top * (light.x / top) ** 3)  # each channel keeps its absmax

    def used(case):
        """The share of the range that the quietest quarter of the channels takes."""
        scaled = top / scale_of(case, quant="int8_static")
        return (scaled / scaled.max())[top.argsort()[: C // 4]].mean()

    assert used(heavy) < used(light)


@pytest.mark.parametrize("ema", [False, True])
def test_a_fixed_alpha_is_the_formula_pooled_over_ties(ema):
    case = make_case(0, ties=Ties(2, 8))
    a, w = (x.abs().amax(0).view(2, 4, 8).amax(1).flatten() for x in (case.x, case.sink))
    expected = normalized((a.sqrt() if ema else a) ** 0.7 / w**0.3)
    torch.testing.assert_close(scale_of(case, alpha=0.7, **{"search.use_ema": ema}), expected)


def test_the_grid_tries_its_range_and_keeps_the_lowest_loss():
    case = make_case(1)
    (result,) = search([case], search="grid", **{"search.min": 0.3, "search.steps": 8})

    assert [c.parameter for c in result.candidates] == [
        None,
        0.3,
        0.4,
        0.5,
        0.6,
        0.7,
        0.8,
        0.9,
        1.0,
    ]
    best = result.candidates[result.chosen]
    assert best.loss == min(c.loss for c in result.candidates)
    torch.testing.assert_close(torch.from_numpy(result.scale), scale_of(case, alpha=best.parameter))
    signal = (case.x[SAMPLED:] @ case.sink.T).square().sum()
    assert result.candidates[0].loss == pytest.approx(
        float(unseen_error(case, torch.ones(C)) / signal), rel=0.1
    )


def test_act_first_flattens_the_activations_down_to_its_clamp():
    case = make_case(2, 1.5)
    given = {"search": "act_first", "quant": "int8_static", "search.clamp_min": 0.1}
    (result,) = search([case], **given)
    a, m = case.x.abs().amax(0), result.candidates[result.chosen].parameter

    assert [c.parameter for c in result.candidates[1:]] == pytest.approx(np.arange(1, 11) / 10)
    torch.testing.assert_close(
        torch.from_numpy(result.scale), normalized((a / (m * a.max())).clamp(0.1, 10))
    )


def test_solve_uses_the_grid_for_fp8():
    (result,) = search([make_case(0)], quant="fp8_static")
    assert [c.name for c in result.candidates] == ["none"] + ["alpha"] * 11


def with_steady_outliers(seed):
    case = make_case(seed, outliers=0)
    case.x[:, :8] += 40 * 2 ** torch.linspace(0, 3, 8)
    return replace(case, sink=torch.randn(1024, C, generator=torch.Generator().manual_seed(seed)))


@pytest.mark.parametrize("quant", ["fp8_static", "fp8_block", "mxfp8"])
@pytest.mark.parametrize("seed", range(3))
def test_steady_outliers_are_put_where_fp8_rounds_them_best(quant, seed):
    case = with_steady_outliers(seed)

    def error(**given):
        x, scale = case.x[SAMPLED:], scale_of(case, from_norm=True, quant=quant, **given)
        step = 2 ** ((x / scale).abs().max() / 448).log2().ceil() * scale
        return ((x / step).to(torch.float8_e4m3fn).float() * step - x).square().sum()

    assert error() < 0.5 * error(search="grid")


@pytest.mark.parametrize(
    "given",
    [{"quant": "fp8_dynamic"}, {"alpha": 0.5}, {"search.power_of_two": True}, {"from_norm": False}],
    ids=str,
)
def test_other_scales_are_not_aligned(given):
    case, given = with_steady_outliers(0), {"quant": "fp8_static", "from_norm": True} | given
    assert torch.equal(scale_of(case, **given), scale_of(case, search="grid", **given))


@pytest.mark.parametrize("mode", ["solve", "grid", "act_first"])
def test_a_site_that_smoothing_would_harm_is_left_as_it_is(mode):
    case = make_case(3)
    # Both sides are whole numbers within one int8 range, so nothing is lost as they stand.
    case.x, case.sink = ((20 * x).round().clamp(-127, 127) for x in (case.x, case.sink))
    case.x[:, 0], case.sink[:, 1] = -127.5, -127.5
    case.x[:, 1], case.sink[:, 0] = 0, 0
    (result,) = search([case], search=mode)
    assert result.chosen == 0
    assert (result.scale == 1).all()


def test_qk_is_scored_on_attention_logits():
    case = make_case(4, 4.0, ties=Ties(2, 16, Rope(16)))
    case = replace(case, q=make_case(5).x, x=case.x[:, :32])
    (result,) = search([case], **{"quant.kv_cache": "fp8"})

    q, k = case.q[:512].view(512, 2, 2, 16), case.x[:512]
    logits = lambda keys: torch.einsum("tgrd,sgd->grts", q, keys.view(512, 2, 16))  # noqa: E731
    top = case.x.abs().amax(0).view(2, 2, 8).amax(1, keepdim=True).expand(2, 2, 8).flatten()
    top = top.clamp(min=0.01 * top.median())
    assert len(result.candidates) == 12
    for candidate in result.candidates[1:4]:
        scale = normalized(top**candidate.parameter)
        rounded = fake_quantize(k / scale, KV_CACHE, (case.x / scale).abs().max()) * scale
        expected = (logits(rounded) - logits(k)).square().sum() / logits(k).square().sum()
        assert candidate.loss == pytest.approx(float(expected), rel=1e-2)


def test_float16_weights_neither_overflow_nor_flush():
    case = make_case(6)
    case.x[:, 0] *= 1e4
    case.sink[:, 0], case.source[1] = 300, 1e-3
    case.x[:, 1] *= 1e4
    assert not (case.sink * scale_of(case, alpha=1.0)).half().isfinite().all()

    scale = scale_of(case, alpha=1.0, dtype=torch.float16)

    assert (case.sink * scale).half().isfinite().all()
    assert (case.source[1] / scale[1]).min() >= torch.finfo(torch.float16).tiny


@pytest.mark.parametrize("mode", ["solve", "grid"])
def test_a_batch_gives_each_site_the_scales_that_it_gets_alone(mode):
    cases = [make_case(seed) for seed in range(3)]
    for case, result in zip(cases, search(cases, search=mode), strict=True):
        torch.testing.assert_close(
            torch.from_numpy(result.scale), scale_of(case, search=mode), rtol=1e-4, atol=0
        )


def test_more_candidates_wait_for_the_device_no_more_often():
    class Waits(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            waiting = (
                "item",
                "tolist",
                "cpu",
                "numpy",
                "__bool__",
                "__float__",
                "__int__",
                "nonzero",
            )
            self.count += getattr(func, "__name__", "") in waiting
            return func(*args, **(kwargs or {}))

    counts = []
    for applied in (2, 40):
        with Waits() as waits:
            search([make_case(0), make_case(1)], search="grid", **{"search.steps": applied})
        counts.append(waits.count)
    assert counts[0] == counts[1] > 0
