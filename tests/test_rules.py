import fnmatch

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st

from ray_smooth import SmoothError, SmoothQuantConfig, smooth_module
from ray_smooth.modeling.hooks import attach
from ray_smooth.plan.site import APPLIERS
from ray_smooth.report.plan import plan_table
from ray_smooth.settings.schema import compose
from tests import fairseq_like, stages, tiny

BOTH = ["ln_to_qkv", "relu_bridge"]
NARROW = {"hidden_size": 32, "intermediate_size": 48}


def llama(depth):
    return tiny.build("llama", num_hidden_layers=depth, **NARROW)


def relu_stack(depth):
    return fairseq_like.build(fairseq_like.LanguageModel, depth)


@torch.no_grad()
def output(model, batch):
    result = model(**batch) if isinstance(batch, dict) else model(batch)
    return getattr(result, "logits", result)


def input_absmax(model, batch):
    """By hooks of the test's own."""
    found = {}
    handles = [
        module.register_forward_pre_hook(
            lambda _, args, name=name: found.__setitem__(name, args[0].abs().flatten(0, -2).amax(0))
        )
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
    ]
    output(model, batch)
    for handle in handles:
        handle.remove()
    return found


def folds(model, layer, applier):
    """The source and the sinks of each site of an applier, written out."""
    names = dict(model.named_modules())
    if applier == "relu_bridge":
        return [(f"{layer}.fc1", [f"{layer}.fc2"])] if f"{layer}.fc1" in names else []
    norm = "input_layernorm" if f"{layer}.input_layernorm" in names else "self_attn_layer_norm"
    found = [(f"{layer}.{norm}", [f"{layer}.self_attn.{x}_proj" for x in "qkv"])]
    if f"{layer}.encoder_attn" in names:
        found.append((f"{layer}.encoder_attn_layer_norm", [f"{layer}.encoder_attn.q_proj"]))
    return found


def assert_smoothed_as(model, batch, config, alphas, settings=None):
    """`alphas` gives the alpha of each layer and applier that must run. Nothing else may change."""
    before, expected_output, absmax = (
        tiny.snapshot(model),
        output(model, batch),
        input_absmax(model, batch),
    )
    expected, touched = tiny.snapshot(model), set()
    for (layer, applier), alpha in alphas.items():
        for source, sinks in folds(model, layer, applier):
            weights = torch.cat([expected[f"{sink}.weight"] for sink in sinks]).abs().amax(0)
            a = absmax[sinks[0]]
            typical = a[a > 0].median()
            scale = torch.where(a > 0, a, typical).clamp(min=0.01 * typical) ** alpha / weights ** (
                1 - alpha
            )
            scale /= scale.log().mean().exp()
            for name in {f"{source}.weight", f"{source}.bias"} & expected.keys():
                expected[name] = (expected[name].t() / scale).t()
                touched.add(name)
            for sink in sinks:
                expected[f"{sink}.weight"] = expected[f"{sink}.weight"] * scale
                touched.add(f"{sink}.weight")

    smooth_module(model, [batch], config, settings=settings)

    assert tiny.changed(before, tiny.snapshot(model)) == touched
    torch.testing.assert_close(tiny.snapshot(model), expected, rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(output(model, batch), expected_output, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("build", [llama, relu_stack])
def test_per_module_sets_the_appliers_and_alpha_of_every_layer(build):
    config = SmoothQuantConfig(
        include=["model.layers.*"], per_module={"model.layers.*": {"appliers": BOTH, "alpha": 0.6}}
    )
    alphas = {(f"model.layers.{i}", applier): 0.6 for i in range(3) for applier in BOTH}
    assert_smoothed_as(build(3), tiny.token_ids(), config, alphas)


@pytest.mark.parametrize("kind", ["m2m_100", "fairseq"])
def test_the_encoder_gets_one_applier_and_the_decoder_both(kind):
    config = SmoothQuantConfig(
        only_appliers=["ln_to_qkv"], per_module={"decoder.layers.*": {"appliers": BOTH}}
    )
    ids = tiny.token_ids(0), tiny.token_ids(1, (4, 30))
    if kind == "fairseq":
        model, prefix, names = (
            fairseq_like.build(fairseq_like.Translator),
            "",
            ("src_tokens", "prev_output_tokens"),
        )
    else:
        model, prefix, names = tiny.build(kind), "model.", ("input_ids", "decoder_input_ids")
    alphas = {(f"{prefix}encoder.layers.{i}", "ln_to_qkv"): 0.5 for i in range(2)}
    alphas |= {(f"{prefix}decoder.layers.{i}", applier): 0.5 for i in range(2) for applier in BOTH}
    assert_smoothed_as(
        model, dict(zip(names, ids, strict=True)), config, alphas, {"search": "fixed"}
    )


THIRD = SmoothQuantConfig(
    include=["model.layers.*"],
    exclude=["model.layers.0.*", "model.layers.1.*", "model.layers.2.*"],
    per_module={"model.layers.20*": {"appliers": BOTH, "alpha": 0.55}},
)


@pytest.mark.parametrize(("build", "last"), [(llama, "down"), (relu_stack, "relu_bridge")])
def test_three_layers_are_excluded_and_one_has_rules_of_its_own(build, last):
    model, reference = build(22), build(22)
    before, expected = tiny.snapshot(model), output(model, tiny.token_ids())

    scales = smooth_module(model, [tiny.token_ids()], THIRD)

    appliers = {i: [] for i in range(22)}
    for site in scales:
        appliers[int(site.split(".")[2].partition(":")[0])].append(site.partition(":")[2])
    usual = ["ln_to_qkv", "vo", "ln_to_mlp", last]
    own = [applier for applier in BOTH if applier in usual]
    assert appliers == {i: [] if i < 3 else own if i == 20 else usual for i in range(22)}
    changed = tiny.changed(before, tiny.snapshot(model))
    assert {int(name.split(".")[2]) for name in changed} == set(range(3, 22))
    torch.testing.assert_close(output(model, tiny.token_ids()), expected, rtol=1e-4, atol=1e-4)

    alone = SmoothQuantConfig(include=["model.layers.20"], only_appliers=BOTH, alpha=0.55)
    assert_smoothed_as(
        reference, tiny.token_ids(), alone, {("model.layers.20", a): 0.55 for a in BOTH}
    )
    torch.testing.assert_close(
        model.model.layers[20].state_dict(), reference.model.layers[20].state_dict()
    )


def test_a_later_applier_sees_the_weights_that_an_earlier_one_left():
    def scales(order):
        config = SmoothQuantConfig(alpha=0.0, per_module={"model.layers.0": {"appliers": order}})
        return smooth_module(llama(1), [tiny.token_ids()], config)

    mlp = llama(1).model.layers[0].mlp
    for order in (["ln_to_mlp", "down"], ["down", "ln_to_mlp"]):
        found = scales(order)
        assert [site.partition(":")[2] for site in found] == order
        up = mlp.up_proj.weight
        if order[0] == "down":
            up = up / found["model.layers.0.mlp:down"][:, None]
        expected = 1 / torch.cat([mlp.gate_proj.weight, up]).abs().amax(0)
        expected /= expected.log().mean().exp()
        torch.testing.assert_close(found["model.layers.0.mlp:ln_to_mlp"], expected)


PATTERNS = st.sampled_from(
    [
        "model.layers.0",
        "layers.1.*",
        "*.self_attn",
        "*.mlp.up_proj",
        "*.k_proj",
        "*norm",
        "*.[02].mlp",
        "*",
    ]
)
SOME = st.lists(PATTERNS, max_size=2)
NAMES = st.lists(st.sampled_from(APPLIERS), unique=True)
ALPHAS = st.just("auto") | st.floats(0, 1)


@given(
    name=st.sampled_from(["llama", "qwen3", "gemma2", "cohere"]),
    config=st.builds(
        SmoothQuantConfig,
        alpha=ALPHAS | st.dictionaries(st.sampled_from(APPLIERS), ALPHAS),
        only_appliers=st.none() | NAMES,
        skip_appliers=NAMES.map(lambda names: names[:1]),
        include=st.none() | SOME,
        exclude=SOME,
        per_module=st.dictionaries(
            PATTERNS,
            st.fixed_dictionaries({}, optional={"alpha": ALPHAS, "appliers": NAMES}),
            max_size=3,
        ),
        observe_exclude=st.lists(PATTERNS, max_size=1),
    ),
)
def test_under_any_rules_excluded_tensors_and_the_function_stay_the_same(name, config):
    model = tiny.build(name, num_hidden_layers=3)
    before, expected = tiny.snapshot(model), tiny.logits(model)
    try:
        smooth_module(model, [tiny.token_ids()], config)
    except SmoothError as error:
        if "leave no site" not in str(error):
            raise
        reject()

    tiny.assert_same_logits(model, expected)
    for tensor in tiny.changed(before, tiny.snapshot(model)):
        parts = tensor.split(".")
        owners = [
            ".".join(parts[start:end]) for start in (0, 1) for end in range(start + 1, len(parts))
        ]
        assert not any(fnmatch.filter(owners, pattern) for pattern in config.exclude)


def decisions(model, **fields):
    record = stages.plan(model, SmoothQuantConfig(**fields)).plan.record()
    entries = record["applied"] + record["skipped"]
    return {entry["site"].removeprefix("model.layers."): entry for entry in entries}


def test_the_later_entry_wins_key_by_key_and_the_plan_names_it(checkpoint):
    found = decisions(
        checkpoint(),
        alpha={"vo": 0.3},
        skip_appliers=["down"],
        per_module=[
            {"match": "layers.1", "alpha": 0.2, "appliers": ["down", "qk", "relu_bridge"]},
            {"match": "*.1.mlp", "alpha": 0.9},
        ],
    )
    down, qk, vo = found["1.mlp:down"], found["1.self_attn:qk"], found["0.self_attn:vo"]
    assert (down["alpha"], down["alpha_rule"]) == (0.9, "per_module['*.1.mlp']")
    assert (
        down["applier_rule"] == qk["applier_rule"] == qk["alpha_rule"] == "per_module['layers.1']"
    )
    assert (qk["alpha"], vo["alpha"], found["0.mlp:ln_to_mlp"]["alpha"]) == (0.2, 0.3, "auto")
    assert found["0.mlp:down"]["reason"] == "listed in skip_appliers"
    assert found["1.self_attn:vo"]["reason"] == "not listed in per_module['layers.1']"
    assert found["1.mlp:relu_bridge"]["reason"] == "the MLP is gated"
    assert "quantized KV cache" in found["0.self_attn:qk"]["reason"]


def test_include_selects_by_sink_and_exclude_by_any_tensor(checkpoint):
    found = decisions(
        checkpoint(), include=["*.v_proj", "*.down_proj"], exclude=["*.1.mlp.up_proj"]
    )
    applied = {site for site, entry in found.items() if "reason" not in entry}
    assert applied == {"0.self_attn:ln_to_qkv", "1.self_attn:ln_to_qkv", "0.mlp:down"}
    assert found["1.mlp:down"]["reason"] == "exclude has '*.1.mlp.up_proj'"


def test_qk_runs_when_the_scheme_quantizes_the_kv_cache(checkpoint):
    plan = stages.plan(checkpoint(), **{"quant.kv_cache": "fp8"}).plan
    assert {planned.site.applier for planned in plan.applied} == tiny.GATED


def test_a_post_norm_model_skips_its_norms_and_says_why(checkpoint):
    table = plan_table(stages.plan(checkpoint("bart")).plan)
    (line,) = (line for line in table.splitlines() if "encoder.layers.*:ln_to_mlp" in line)
    assert "0-1" in line
    assert "also feeds the residual" in line


def test_unobserved_modules_get_no_hook(checkpoint):
    config = SmoothQuantConfig(observe_include=["*.mlp"], observe_exclude=["layers.0.*.down_proj"])
    plan, model = stages.plan(checkpoint(), config).plan, tiny.build("llama")

    with attach(
        lambda layer, name: model.get_submodule(f"{layer.name}.{name}"), plan.taps, print, print
    ):
        hooked = {n for n, m in model.named_modules() if m._forward_pre_hooks or m._forward_hooks}

    assert hooked == {f"model.layers.{x}_proj" for x in ("0.mlp.gate", "1.mlp.gate", "1.mlp.down")}
    assert not any(module._forward_pre_hooks for module in model.modules())
    reasons = {site.name: site.reason for site in plan.skipped}
    assert reasons["model.layers.0.mlp:down"].startswith("no statistics: observe_exclude")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"include": ["model.layer.1"]},
            r"include.*'model.layer.1' matches no module. Nearest: model.layers.1,",
        ),
        ({"per_module": {"*.mpl": {"alpha": 0.5}}}, "per_module.*matches no module"),
        ({"only_appliers": ["dwon"]}, "unknown applier 'dwon'. Nearest: down"),
        ({"alpha": {"v0": 0.5}}, "unknown applier 'v0'"),
        ({"per_module": {"*": {"appliers": ["up"]}}}, "unknown applier 'up'"),
        ({"per_module": {"*": {"appliers": ["vo", "vo"]}}}, "each applier once"),
        ({"per_module": {"*": {"alhpa": 0.5}}}, r"Unknown setting smooth.per_module.0.alhpa"),
        ({"per_module": {"*": 0.5}}, "write {pattern"),
        ({"only_appliers": ["relu_bridge"]}, "(?s)no site to smooth.*the MLP is gated"),
        ({"include": []}, "no site to smooth"),
        ({"alpha": 5}, "smooth.alpha=5 is not valid.*from 0 to 1"),
        ({"alpha": True}, "from 0 to 1"),
        ({"alpha": float("nan")}, "from 0 to 1"),
        ({"exlude": ["*"]}, "Unknown setting smooth.exlude. Nearest: smooth.exclude"),
    ],
)
def test_bad_rules_are_refused(fields, message, checkpoint):
    with pytest.raises(SmoothError, match=message):
        decisions(checkpoint(), **fields)


def test_a_rule_that_covers_no_sink_gets_a_warning(checkpoint):
    config = SmoothQuantConfig(per_module={"*.input_layernorm": {"alpha": 0.9}})
    assert "selects no site" in stages.plan(checkpoint(), config).notes[0]


def test_unobserving_the_projections_drops_q_k_and_v_too(checkpoint):
    plan = stages.plan(checkpoint(), SmoothQuantConfig(observe_exclude=["*.self_attn.*"])).plan
    assert all(".mlp." in tap.name for tap in plan.taps)


def test_a_shared_config_may_turn_unmatched_patterns_into_warnings(checkpoint):
    job = stages.plan(checkpoint(), SmoothQuantConfig(exclude=["*.experts"], unmatched="warn"))
    assert "'*.experts' matches no module" in job.notes[0]
    assert len(job.plan.applied) == 8


RULES = """\
include: ["model.layers.*"]
exclude: ["model.layers.0.*", "model.layers.1.*", "model.layers.2.*"]
per_module:
  "model.layers.20*": {appliers: [ln_to_qkv, relu_bridge], alpha: "0.55"}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_yaml_file_gives_the_same_rules_and_other_settings_override_it(encoding, tmp_path):
    path = tmp_path / "rules.yaml"
    path.write_text(RULES, encoding, newline="\r\n")
    assert SmoothQuantConfig.from_yaml(path).model_dump() == THIRD.model_dump()
    merged = compose({"smooth.file": path, "smooth.exclude": ["x"]}).smooth
    assert merged.model_dump() == THIRD.model_dump() | {"exclude": ("x",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RULES + "exclude: []", "(?s)exclude is repeated.*line 5"),
        ("include: [*.mlp]", "not valid YAML"),
        ("", "must hold"),
    ],
)
def test_a_broken_yaml_file_is_refused(text, message, tmp_path):
    (tmp_path / "rules.yaml").write_text(text)
    with pytest.raises(SmoothError, match=message):
        SmoothQuantConfig.from_yaml(tmp_path / "rules.yaml")
