"""Models that no family describes. The built-in families and transformers are the oracles."""

import json
import random

import pytest
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import discovery
from benchmarks.shrunk import shrunk
from ray_smooth import SmoothError, SmoothQuantConfig
from ray_smooth.plan import families
from ray_smooth.plan.site import Site
from tests import command, stages, tiny
from tests.marks import in_ci
from tests.test_checkpoints import edit_json

NEWEST = [
    *("deepseek_v4", "hy_v4", "glm5_next", "qwen4_exp", "minimax_m3_vl", "step3p7"),
    *("mimo_v2_flash", "laguna"),
]
QUICK = ["gpt2", "phi3", "deepseek_v32", "nemotron_h-latent"]

OWN_CODE = """
from transformers.models.{module} import modeling_{module} as base


class NovelConfig(base.{base}Config):
    model_type = "novel"


class ClampedMLP(base.{base}MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-50, 50))


class Novel(base.{base}ForCausalLM):
    config_class = NovelConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = ClampedMLP(config)
"""


@pytest.fixture
def without_families(monkeypatch):
    return lambda: monkeypatch.setattr(families, "built_in", dict)


def saved(model_type, folder):
    return tiny.save(shrunk(model_type), folder / "source")


def folds(job):
    """Each fold but those of the logits, as what it divides and multiplies, with its applier."""

    def spelt_out(parts):
        return frozenset((p.tensor, p.axis, p.offset, p.power, positions(p.span)) for p in parts)

    def positions(span):
        starts = (span.start + block * span.stride for block in range(span.blocks))
        return tuple(start + place for start in starts for place in range(span.size))

    sites = [site for site in job.layout.sites if isinstance(site, Site) and site.kind != "logits"]
    return {(spelt_out(s.sources), spelt_out(s.sinks), s.width): s.applier for s in sites}


def sinks_of(job, applier):
    return {part.module for site in job.sites if site.applier == applier for part in site.sinks}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.matrix)
        for name in tiny.FAMILIES
    ],
)
def test_discovery_finds_a_built_in_familys_folds_and_no_other(name, checkpoint, without_families):
    declared = stages.plan(checkpoint(name))
    without_families()
    discovered = stages.plan(checkpoint(name))
    assert discovered.discovered
    assert not declared.discovered
    assert folds(discovered) == folds(declared)


SAMPLE = random.Random(0).sample(discovery.MODEL_TYPES, 8)


@pytest.mark.parametrize("model_type", in_ci(SAMPLE[:4], SAMPLE))
def test_a_sample_of_transformers_models_keep_their_logits(model_type, tmp_path):
    outcome, detail = discovery.judge(model_type, tmp_path)
    assert outcome == discovery.KEPT, detail


@pytest.mark.matrix
@pytest.mark.parametrize("model_type", NEWEST)
def test_the_newest_families_keep_their_logits(model_type, tmp_path):
    outcome, detail = discovery.judge(model_type, tmp_path)
    assert outcome == discovery.KEPT, detail


@pytest.mark.parametrize("model_type", ["deepseek_v4", "hy_v4"])
def test_clamped_experts_are_left_unfolded_and_an_indexer_is_scaled(model_type, tmp_path):
    job = stages.plan(saved(model_type, tmp_path))

    assert not [site for site in job.sites if site.expert is not None]
    assert any("large scales" in site.reason for site in job.plan.skipped)
    assert any(".experts." in module for module in sinks_of(job, "ln_to_mlp"))
    assert any(".indexer." in module for module in sinks_of(job, "ln_to_qkv"))
    assert not [p for p in job.selection.projections if ".indexer." in p.module]


@pytest.mark.parametrize("model_type", ["starcoder2", "olmoe", "jamba"])
def test_the_written_file_gives_the_same_plan(model_type, tmp_path):
    source, file = saved(model_type, tmp_path), tmp_path / "out/architecture.py"
    stages.run(source, tmp_path / "out", stage="plan")

    discovered = stages.plan(source)
    described = stages.plan(source, SmoothQuantConfig(architecture=file))

    assert "architecture.py" in discovered.notes[0]
    assert not described.discovered
    assert described.plan == discovered.plan
    assert described.selection.projections == discovered.selection.projections


def test_an_edited_file_is_never_replaced_and_works_once_it_is_named(tmp_path):
    source, out = saved("starcoder2", tmp_path), tmp_path / "out"
    file = out / "architecture.py"
    for _ in range(2):
        stages.run(source, out, stage="plan")
    edited = file.read_text().replace('"ln_to_mlp"', '"mine"')
    file.write_text(edited)

    for stage in ("plan", "convert"):
        with pytest.raises(SmoothError, match=r"architecture\.py has been edited"):
            stages.run(source, out, stage=stage, overwrite=True)
    stages.run(source, out, SmoothQuantConfig(architecture=file), stage="convert")

    assert file.read_text() == edited
    assert "mine" in {s["applier"] for s in json.loads((out / "plan.json").read_text())["applied"]}


def test_rules_name_discovered_sites_and_transformers_loads_the_export(tmp_path):
    source = saved("olmoe", tmp_path)
    config = SmoothQuantConfig(per_module={"layers.1.self_attn": {"appliers": ["vo"]}})
    settings = {"export": True, "quant": "fp8_dynamic", "evaluate.samples": 1}

    result = stages.run(source, tmp_path / "out", config, **settings)

    applied = {site.name for site in stages.plan(source, config).sites}
    assert "model.layers.1.self_attn:vo" in applied
    assert "model.layers.1.self_attn:ln_to_qkv" not in applied
    assert "model.layers.0.self_attn:ln_to_qkv" in applied
    assert "model.layers.0.mlp.experts.0.down_proj.weight_scale" in tiny.tensors(result.quantized)
    assert_close_to(source, result.quantized)


def own_logits(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return tiny.logits(load(folder, trust_remote_code=True))


def assert_close_to(source, export):
    expected, found = own_logits(source), own_logits(export)
    assert 0 < (found - expected).norm() < 0.3 * expected.norm()


@pytest.fixture
def novel(tmp_path, monkeypatch):
    """A model of an unknown type, whose own code clamps the MLP of one of transformers'."""
    code = tmp_path / "code"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(code))
    monkeypatch.syspath_prepend(code)

    def make(base, **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(base.lower(), **tiny.LLAMA, **changes)
        model = tiny.plant_outliers(transformers.AutoModelForCausalLM.from_config(config))
        source = tiny.save(model, tmp_path / base)
        (source / "novel.py").write_text(OWN_CODE.format(base=base, module=base.lower()))
        classes = {"AutoConfig": "novel.NovelConfig", "AutoModelForCausalLM": "novel.Novel"}
        edit_json(source / "config.json", model_type="novel", auto_map=classes, architectures=None)
        return source

    return make


def test_a_models_own_code_is_discovered_when_it_is_trusted(novel, tmp_path):
    source = novel("Llama")
    with pytest.raises(SmoothError, match="trust_remote_code=true"):
        stages.plan(source)

    job, _, _ = stages.smooth(source, tmp_path / "out", trust_remote_code=True)

    assert {site.applier for site in job.sites} == {"ln_to_qkv", "vo", "ln_to_mlp"}
    found, expected = own_logits(tmp_path / "out/model"), own_logits(source)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_model_without_an_exact_fold_is_rounded_and_exported(novel, tmp_path):
    source = novel("Olmo", clip_qkv=8.0)  # its norms have no weights
    with pytest.raises(SmoothError, match=r"no exact fold.*makes no export"):
        stages.plan(source, trust_remote_code=True)

    settings = {"export": True, "quant.rounding": "gptq", "evaluate.samples": 1}
    result = stages.run(source, tmp_path / "out", trust_remote_code=True, **settings)

    assert not tiny.changed(tiny.tensors(source), tiny.tensors(result.model))
    assert torch.int8 in {tensor.dtype for tensor in tiny.tensors(result.quantized).values()}
    assert_close_to(source, result.quantized)


def test_a_streamed_model_gives_the_scales_of_a_whole_one(tmp_path):
    source = saved("olmoe", tmp_path)
    whole, streamed = (
        stages.smooth(source, tmp_path / str(stream), **{"engine.stream": stream})[2]
        for stream in (False, True)
    )
    torch.testing.assert_close(streamed, whole, rtol=1e-3, atol=0)


@pytest.mark.slow
@pytest.mark.matrix
def test_the_command_discovers_a_model_and_calibrates_it_on_two_replicas(tmp_path):
    source = saved("olmoe", tmp_path)
    settings = "engine.replicas=2", "engine.stream=true", "data.samples=8", "evaluate.samples=1"

    done = command.succeed(f"model={source}", f"output_dir={tmp_path / 'out'}", *settings)

    assert str(tmp_path / "out/architecture.py") in done.stdout + done.stderr
    assert (tmp_path / "out/architecture.py").is_file()
    tiny.assert_same_logits(tiny.load(tmp_path / "out/model"), own_logits(source))


def test_tensors_that_match_no_module_are_refused(tmp_path):
    source = saved("starcoder2", tmp_path)
    renamed = {name.replace("c_fc", "fc"): x for name, x in tiny.tensors(source).items()}
    save_file(renamed, source / "model.safetensors", {"format": "pt"})
    with pytest.raises(SmoothError, match=r"Cannot discover the folds of 'starcoder2'.*c_fc"):
        stages.plan(source)


@pytest.mark.parametrize("stream", in_ci([True], [False]))
def test_a_bfloat16_model_whose_norms_stay_in_float32_runs(stream, tmp_path):
    source = tiny.save(shrunk("deepseek_v4").bfloat16(), tmp_path / "source")
    settings = {"engine.dtype": "bfloat16", "engine.stream": stream, "data.samples": 2}
    check = stages.run(source, tmp_path / "out", **settings).summary["whole_model"]
    assert (check["dtype"], 0 < check["error"] <= check["limit"]) == ("bfloat16", True)
