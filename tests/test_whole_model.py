"""Models that a gate of single layers on random input would pass, and the whole-model check."""

import json
import shutil

import pytest
import torch
import transformers

from ray_smooth import GateError, SmoothError, SmoothQuantConfig, smooth_module
from ray_smooth.modeling.paused import PausedPass
from ray_smooth.plan.site import APPLIERS
from ray_smooth.run.job import Job
from tests import stages, tiny
from tests.marks import in_ci
from tests.test_checkpoints import edit_json, edited

EVERYTHING = SmoothQuantConfig(only_appliers=APPLIERS)
OWN_CODE = """
import torch
from transformers import LlamaForCausalLM

class OwnForCausalLM(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            self.change(layer, config)
"""
INNER_NORM = """
    def change(self, layer, config):
        norm = layer.mlp.norm = torch.nn.RMSNorm(config.intermediate_size, elementwise_affine={})
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, args: norm(args[0]))
"""
# Each layer adds the values of the first to its own. They travel in a dict that `forward` makes.
SHARED_VALUES = """
    def change(self, layer, config):
        held = {}
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: held.update(shared=kwargs.get("shared", {})), with_kwargs=True
        )
        layer.self_attn.v_proj.register_forward_hook(
            lambda _, args, v: (v + held["shared"].setdefault("v", v)) / 2
        )

    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs, shared={})
"""
OLMO = """
from dataclasses import replace
from ray_smooth.architecture import NoNorm, Stack
from ray_smooth.plan.families import llama
none = NoNorm("the norm has no weights")
blocks = lambda config, index: [llama.attention(config, norm=none), llama.mlp(norm=none)]
ARCHITECTURE = replace(llama.ARCHITECTURE, model_types=["olmo"], stacks=[Stack("layers", blocks)])
"""


def nothing_loads(folder):
    return not list(folder.rglob("config.json")) and not list(folder.rglob("model*"))


@pytest.fixture
def with_own_class(checkpoint, tmp_path, monkeypatch):
    """A Llama whose auto_map names a class with these methods."""
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")

    def make(methods, change=lambda tensors: None, dtype="float32"):
        source = edited(checkpoint("llama", dtype), tmp_path / tmp_path.name, change)
        (source / "own.py").write_text(OWN_CODE + methods)
        classes = {"AutoModelForCausalLM": "own.OwnForCausalLM"}
        edit_json(source / "config.json", auto_map=classes, architectures=["OwnForCausalLM"])
        return source

    return make


def own_logits(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return tiny.logits(load(folder, trust_remote_code=True))


def add_inner_norms(tensors):
    tensors |= {f"model.layers.{n}.mlp.norm.weight": torch.rand(192) + 0.5 for n in range(2)}


@pytest.mark.parametrize("weighted", [True, False])
def test_a_model_with_its_own_class_is_gated_as_that_class_or_refused(
    weighted, with_own_class, tmp_path
):
    source = with_own_class(INNER_NORM.format(weighted), *[add_inner_norms] * weighted)
    out, trusted = tmp_path / "out", {"trust_remote_code": True, "stage": "convert"}
    with pytest.raises(SmoothError, match=r"own\.OwnForCausalLM.*trust_remote_code=true"):
        stages.run(source, out)
    with pytest.raises(GateError, match=r"computes, by \S+ at mlp\.down_proj"):
        stages.run(source, out, **trusted)
    assert nothing_loads(out)

    result = stages.run(source, out, SmoothQuantConfig(skip_appliers=["down"]), **trusted)

    assert tiny.changed(tiny.tensors(source), tiny.tensors(result.model))
    torch.testing.assert_close(own_logits(result.model), own_logits(source), atol=1e-4, rtol=0)
    assert stages.plan(source, engine="auto", **trusted).engine().name == "transformers"


@pytest.mark.parametrize(
    ("name", "tensor"),
    [("llama", "1.mlp.norm.weight"), ("mixtral", "1.block_sparse_moe.experts.5.w2.scale")],
)
def test_a_layer_weight_that_the_class_does_not_use_is_refused(name, tensor, checkpoint, tmp_path):
    unused = {f"model.layers.{tensor}": torch.ones(64)}
    source = edited(checkpoint(name), tmp_path / "source", lambda tensors: tensors.update(unused))
    with pytest.raises(SmoothError, match=r"layers\.1.*does not use"):
        stages.run(source, tmp_path / "out")
    assert nothing_loads(tmp_path / "out")


def test_old_buffers_and_code_that_transformers_adopted_are_accepted(checkpoint, tmp_path):
    buffers = {
        "attention.bias": torch.ones(1, 1, 8, 8, dtype=torch.bool),
        "attention.masked_bias": torch.tensor(-torch.inf),
        "attention.rotary_emb.inv_freq": torch.ones(4),
    }
    added = {f"gpt_neox.layers.0.{name}": value for name, value in buffers.items()}
    neox = edited(checkpoint("gpt_neox"), tmp_path / "neox", lambda tensors: tensors.update(added))
    phi = shutil.copytree(checkpoint("phi3"), tmp_path / "phi")
    edit_json(
        phi / "config.json", auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    )

    assert stages.run(neox, tmp_path / "one", stage="convert").model
    assert (
        "transformers' phi3"
        in stages.run(phi, tmp_path / "two", stage="convert").summary["notes"][-1]
    )


def huge_up_behind_a_closed_gate(tensors):
    mlp = "model.layers.0.mlp"
    tensors[f"{mlp}.gate_proj.bias"][:4] = -20
    tensors[f"{mlp}.gate_proj.weight"][:4] = 0
    tensors[f"{mlp}.up_proj.weight"][:4] *= 2000


def half_logits(folder):
    return tiny.logits(tiny.load(folder).half())


@pytest.mark.parametrize("appliers", [None, ["down"]])
def test_a_float16_model_stays_finite_in_float16(appliers, checkpoint, tmp_path):
    plain = checkpoint("llama", "float16", mlp_bias=True)
    source = edited(plain, tmp_path / "source", huge_up_behind_a_closed_gate)
    config = SmoothQuantConfig(alpha=0.9, only_appliers=appliers)
    result = stages.run(source, tmp_path / "out", config, stage="convert")
    torch.testing.assert_close(half_logits(result.model), half_logits(source), atol=0.01, rtol=0)


def test_the_gate_sees_a_float16_overflow_that_no_statistics_could_bound(checkpoint, tmp_path):
    plain = checkpoint("llama", "float16", mlp_bias=True)
    source = edited(plain, tmp_path / "source", huge_up_behind_a_closed_gate)
    with pytest.raises(GateError, match=r"layers\.0 overflows float16 at mlp\.down_proj"):
        stages.run(
            source, tmp_path / "out", SmoothQuantConfig(alpha=0.9), **{"calibrate.norms": False}
        )
    assert nothing_loads(tmp_path / "out")


def test_a_model_that_overflows_its_own_float16_is_checked_in_bfloat16(checkpoint, tmp_path):
    def overflow(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][:4] = 30_000

    source = edited(checkpoint("llama", "float16"), tmp_path / "source", overflow)
    assert not half_logits(source).isfinite().all()
    result = stages.run(source, tmp_path / "out", stage="convert", **{"engine.dtype": "float32"})
    assert result.summary["whole_model"]["dtype"] == "bfloat16"


@pytest.mark.parametrize("clip", [8.0, None])
def test_a_clamp_that_only_real_text_reaches_fails_the_gate(clip, tmp_path):
    torch.manual_seed(0)
    model = transformers.OlmoForCausalLM(
        transformers.OlmoConfig(**tiny.LLAMA, clip_qkv=clip)
    ).eval()
    with torch.no_grad():  # all tokens share a direction, which v reads and random input lacks
        direction = torch.randn(128).sign()
        model.model.embed_tokens.weight += 0.1 * direction
        model.model.layers[0].self_attn.v_proj.weight[:8] = 0.1 * direction
    source = tiny.save(model, tmp_path / "source")
    (tmp_path / "olmo.py").write_text(OLMO)
    config = SmoothQuantConfig(architecture=tmp_path / "olmo.py", alpha=0.3, only_appliers=["vo"])

    if clip is None:
        tiny.assert_same_logits(
            tiny.load(stages.run(source, tmp_path / "out", config).model), tiny.logits(model)
        )
        return
    with pytest.raises(GateError, match="to reach any clamp"):
        stages.run(source, tmp_path / "out", config)
    assert nothing_loads(tmp_path / "out")


def test_a_clamp_that_the_batches_miss_fails_the_gate_in_memory(tmp_path):
    torch.manual_seed(0)
    model = transformers.OlmoForCausalLM(transformers.OlmoConfig(**tiny.LLAMA, clip_qkv=8.0)).eval()
    (tmp_path / "olmo.py").write_text(OLMO)
    with pytest.raises(GateError, match="to reach any clamp"):
        smooth_module(
            model, [tiny.token_ids()], SmoothQuantConfig(architecture=tmp_path / "olmo.py")
        )


@pytest.mark.parametrize(("dtype", "samples"), [("float32", 0), ("bfloat16", 0), ("float16", 1)])
def test_a_fold_that_breaks_another_layer_fails_the_check(dtype, samples, with_own_class, tmp_path):
    source, out = with_own_class(SHARED_VALUES, dtype=dtype), tmp_path / "out"
    settings = {"trust_remote_code": True, "evaluate.samples": samples, "export": True}
    with pytest.raises(GateError, match=f"whole-model check failed.*noise of {dtype}"):
        stages.run(source, out, **settings)
    assert nothing_loads(out)
    assert stages.run(source, out, SmoothQuantConfig(skip_appliers=["vo"]), **settings).model


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    "name",
    in_ci(
        ["llama", "gpt2", "mbart", "gemma2", "hy_v3", "gpt_oss", "deepseek_v32", "qwen3_next"],
        tiny.FAMILIES,
    ),
)
def test_every_family_passes_in_16_bits(name, dtype, checkpoint, tmp_path):
    small = {"data.samples": 2, "engine.dtype": "float32", "search.steps": 3, "stage": "convert"}
    check = stages.run(checkpoint(name, dtype), tmp_path, EVERYTHING, **small).summary[
        "whole_model"
    ]
    assert check["dtype"] == dtype
    assert check["tokens"] >= 256
    assert (
        check["noise"]
        != check["error"]
        <= check["limit"]
        < 30 * torch.finfo(getattr(torch, dtype)).eps
    )


def test_the_checks_error_is_that_of_the_published_model_in_transformers(checkpoint, tmp_path):
    source = checkpoint("qwen2", "bfloat16")
    result = stages.run(source, tmp_path, stage="convert")
    ids = torch.tensor(
        [ids.tolist() for ids in stages.plan(source).check_text.chunks[0].streams["source"]]
    )

    with torch.no_grad():
        load = transformers.AutoModelForCausalLM.from_pretrained
        expected, found = tiny.load(source)(ids).logits, load(result.model)(ids).logits.float()
    distance, size = (
        (x - x.mean(-1, keepdim=True)).norm(dim=-1) for x in (found - expected, expected)
    )
    assert result.summary["whole_model"]["error"] == pytest.approx(
        float((distance / size).mean()), rel=0.1
    )


def test_tipped_routings_are_counted_and_do_not_fail_an_exact_fold(checkpoint, tmp_path):
    def near_ties(tensors):
        router = tensors["model.layers.0.mlp.gate.weight"]
        router[1::2] = router[::2] * (1 + 1e-7)

    source = edited(checkpoint("qwen3_moe", num_experts_per_tok=1), tmp_path / "source", near_ties)
    check = stages.run(source, tmp_path / "out", stage="convert").summary["whole_model"]
    assert check["tipped"] > 10
    assert check["error"] < 1e-5


def test_the_check_in_one_process_holds_one_layer(with_own_class, tmp_path, monkeypatch):
    modules, held, wait = {}, set(), PausedPass._wait

    def watched(self, layer, module, *args):
        wait(self, layer, module, *args)
        modules.setdefault(self, []).append(module)
        held.add(sum(not next(one.parameters()).is_meta for one in modules[self]))

    monkeypatch.setattr(PausedPass, "_wait", watched)
    source = with_own_class("    def change(self, layer, config): pass")

    result = stages.run(source, tmp_path / "out", trust_remote_code=True)

    assert (len(modules), held) == (3, {1})
    assert "Check:      the whole model passed in float32" in str(result)


@pytest.mark.parametrize("name", in_ci(["mbart", "gemma4", "glm_moe_dsa"], tiny.FAMILIES))
def test_the_check_on_many_workers_equals_the_one_in_one_process(
    name, checkpoint, tmp_path, monkeypatch
):
    def checked(workers):
        small = {"data.samples": 2, "stage": "convert", "workers": workers}
        return stages.run(checkpoint(name), tmp_path, **small).summary["whole_model"]

    many, one = stages.InProcess(2), stages.InProcess()
    spread = checked(many)
    shutil.rmtree(tmp_path / "model")
    monkeypatch.setattr(Job, "is_plain", False)

    assert checked(one) == spread
    assert "check the whole model" in set(one.ran) - set(many.ran)


def test_many_workers_see_what_a_layer_leaves_in_its_arguments(
    with_own_class, tmp_path, monkeypatch
):
    monkeypatch.setattr(Job, "is_plain", True)
    source, options = with_own_class(SHARED_VALUES), {"trust_remote_code": True}
    with pytest.raises(GateError, match="whole-model check failed"):
        stages.run(source, tmp_path / "out", workers=stages.InProcess(2), **options)
    sound = SmoothQuantConfig(skip_appliers=["vo"])
    assert stages.run(source, tmp_path / "out", sound, stages.InProcess(2), **options).model


@pytest.mark.parametrize("tokenizer", [True, False])
def test_a_second_phase_without_data_still_checks(tokenizer, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("hy_v3", "bfloat16"), tmp_path / "source")
    stages.run(source, tmp_path / "out", stage="search")
    for path in [] if tokenizer else source.glob("tokenizer*"):
        path.unlink()

    result = stages.run(source, tmp_path / "out", stats=tmp_path / "out/stats")

    check = json.loads((tmp_path / "out/gate.json").read_text())["whole_model"]
    assert check["text"] == ("the shipped held-out text" if tokenizer else "random tokens")
    assert any("random tokens" in note for note in result.summary["notes"]) != tokenizer
    assert result.summary["stages"]["search"]["reused"]


def test_a_pinned_alpha_that_does_harm_fails_only_if_a_gain_is_required(checkpoint, tmp_path):
    harmful, judged = SmoothQuantConfig(alpha=0.0), {"evaluate.samples": 2, "export": True}

    def spread(tensors):  # alpha 0 moves a harmless outlier of the weights into the activations
        tensors["model.layers.0.mlp.gate_proj.weight"][0, :2] = 300
        tensors["model.layers.0.mlp.up_proj.weight"][0] = 0

    source = edited(checkpoint(), tmp_path / "source", spread)
    with pytest.raises(SmoothError, match="without smoothing, so this run published no"):
        stages.run(source, tmp_path / "out", harmful, **judged, **{"evaluate.require_gain": True})
    assert nothing_loads(tmp_path / "out")

    result = stages.run(source, tmp_path / "out", harmful, **judged)
    *_, quality, _sglang, _serve = str(result).splitlines()
    assert "WORSE" in quality
    assert "evaluate.require_gain" in quality
    required = judged | {"evaluate.require_gain": True, "quant": "int8_static"}
    assert stages.run(checkpoint(), tmp_path / "good", **required).model


def test_an_evaluation_that_fails_leaves_nothing_that_loads(checkpoint, tmp_path):
    class Failing(stages.InProcess):
        def before(self, task):
            if task.name == "compare predictions":
                raise MemoryError

    with pytest.raises(MemoryError):
        stages.run(checkpoint(), tmp_path, workers=Failing(), **{"evaluate.samples": 1})
    assert not list(tmp_path.rglob("config.json"))


@pytest.mark.parametrize(("samples", "own"), [(1, False), (4, True)])
def test_too_little_text_gives_way_to_the_shipped_one(samples, own, checkpoint):
    given = {"data.samples": samples, "data.length": 32, "evaluate.samples": 1}
    text = stages.plan(checkpoint(), **given, **{"evaluate.length": 32}).check_text
    assert (text.origin.endswith("sample.jsonl"), text.tokens) == (own, 128 if own else 256)
