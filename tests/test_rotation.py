"""`rotate=true`, against transformers on the original checkpoint."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.modeling_layers import MtpLayer

from benchmarks.shrunk import shrunk
from ray_smooth import GateError, SmoothError
from ray_smooth.checkpoint.rotated import RotatedWeights
from ray_smooth.checkpoint.rotation_matrix import rotate
from ray_smooth.plan import experts
from ray_smooth.run import prepare
from ray_smooth.stages.rotate import Rotator, needs_twin
from tests import command, stages, tiny
from tests.marks import in_ci
from tests.test_checkpoints import edited

CENTRED = ("cohere", "opt", "gpt2", "gpt_neox", "bloom", "falcon", "m2m_100", "mbart", "bart")
NORM_AFTER = ("gemma2", "gemma3_text", "gemma4_text", "olmo2", "glm4")
REFUSED = {
    name: "other towers write into the residual stream"
    if "text_config" in family.config
    else "subtract the mean"
    if family.model_type in CENTRED
    else "norms after its blocks"
    for name, family in tiny.FAMILIES.items()
    if "text_config" in family.config or family.model_type in CENTRED + NORM_AFTER
}
ROTATED = [name for name in tiny.FAMILIES if name not in REFUSED]
# One of each kind of block and of stored experts runs in CI.
IN_CI = ("llama-tied-biased", "phi3", "gpt_oss", "deepseek_v32", "qwen3_next", "nemotron_h-latent")


def rotated(source, folder, **settings):
    return stages.run(source, folder, rotate=True, **{"stage": "convert", **settings})


def original_logits(source):
    return tiny.logits(tiny.load(source))


@given(st.integers(1, 400), st.integers(0, 9))
def test_the_matrix_of_any_size_is_orthogonal_and_spreads_every_channel(size, seed):
    identity = torch.eye(size, dtype=torch.float64)
    matrix = rotate(identity, seed)
    torch.testing.assert_close(matrix @ matrix.T, identity)
    assert matrix.abs().max() <= (2 / size) ** 0.5 + 1e-12


@pytest.mark.parametrize("name", in_ci(IN_CI, ROTATED))
def test_a_rotated_and_smoothed_checkpoint_keeps_its_logits(name, checkpoint, tmp_path):
    result = rotated(checkpoint(name), tmp_path)

    expected = original_logits(checkpoint(name))
    tiny.assert_same_logits(tiny.load(tmp_path / "rotated"), expected)
    tiny.assert_same_logits(model := tiny.load(result.model), expected)
    embedding = tiny.load(checkpoint(name)).get_input_embeddings().weight
    torch.testing.assert_close(model.get_input_embeddings().weight, rotate(embedding, 0).float())
    assert "Adapters and draft models that were made for the original no longer fit" in str(result)


def test_odd_sizes_in_several_shards_keep_their_logits(tmp_path):
    model = tiny.build("llama-tied-biased", hidden_size=105, num_attention_heads=3, head_dim=22,
                       num_key_value_heads=1)  # fmt: skip
    source = tiny.save(model, tmp_path / "source", max_shard_size="200KB")
    result = rotated(source, tmp_path / "out")
    assert len(list(result.model.glob("*.safetensors"))) > 2
    tiny.assert_same_logits(tiny.load(result.model), tiny.logits(model))


def test_the_heads_of_v_are_turned_and_the_norms_are_absorbed(checkpoint, tmp_path):
    rotated(checkpoint(), tmp_path, stage="calibrate")
    before, after = (tiny.tensors(folder) for folder in (checkpoint(), tmp_path / "rotated"))
    v, norm = (f"model.layers.1.{name}.weight" for name in ("self_attn.v_proj", "input_layernorm"))
    r, q = (rotate(torch.eye(size), 0).float() for size in (128, 32))
    torch.testing.assert_close(after[v], torch.block_diag(q, q).T @ (before[v] * before[norm]) @ r)
    assert after[norm].eq(1).all()


@pytest.mark.parametrize("name", REFUSED)
def test_an_inexact_family_is_refused_before_any_work(name, checkpoint, tmp_path):
    with pytest.raises(SmoothError, match=f"cannot be rotated exactly: .*{REFUSED[name]}"):
        rotated(checkpoint(name), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("helium", "no built-in family says"), ("deepseek_v4", "hyper-connections")],
)
def test_a_discovered_model_is_refused(model_type, reason, tmp_path):
    with pytest.raises(SmoothError, match=reason):
        stages.plan(tiny.save(shrunk(model_type), tmp_path), rotate=True)


def test_a_model_without_a_head_or_with_an_unknown_one_is_refused(checkpoint, tmp_path):
    with pytest.raises(SmoothError, match="its outputs are hidden states"):
        stages.plan(tiny.save(tiny.build("llama").model, tmp_path / "base"), rotate=True)
    more = {"medusa_head.weight": torch.ones(4, 128)}
    source = edited(checkpoint(), tmp_path / "more", lambda tensors: tensors.update(more))
    with pytest.raises(SmoothError, match=r"does not say what medusa_head\.weight does"):
        stages.plan(source, rotate=True)


def leave_unrotated(monkeypatch, tensor):
    """Drop a tensor from every plan. Returns a list that gets each plan's tensors."""
    plan, planned = prepare.plan_rotation, []

    def without(*arguments):
        whole = plan(*arguments)
        planned[:] = [*whole.turns, *whole.absorbed]
        turns, absorbed = (
            {name: value for name, value in some.items() if name != tensor}
            for some in (whole.turns, whole.absorbed)
        )
        return replace(whole, turns=turns, absorbed=absorbed)

    monkeypatch.setattr(prepare, "plan_rotation", without)
    return planned


@pytest.mark.parametrize(
    "name",
    [
        "gpt_oss",
        *(pytest.param(n, marks=pytest.mark.matrix) for n in ("qwen2_moe", "deepseek_v32")),
    ],
)
def test_any_one_unrotated_tensor_fails_the_gate(name, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "GROUP_ELEMENTS", 1 << 16)
    source = checkpoint(name)
    with monkeypatch.context() as patch:
        planned = leave_unrotated(patch, None)
        rotated(source, tmp_path / "control", stage="calibrate")
    tensors = [
        t for t in planned if ".layers.1." not in t and not any(f"[{n}]" in t for n in range(5))
    ]
    assert len(tensors) > 12
    for tensor in tensors:
        with monkeypatch.context() as patch:
            leave_unrotated(patch, tensor)
            with pytest.raises(GateError, match="the rotation changes what"):
                rotated(source, tmp_path / "out")
        assert not (tmp_path / "out/rotated").exists()


def test_a_tensor_that_is_written_unrotated_fails_the_gate(checkpoint, tmp_path, monkeypatch):
    write, name = Rotator._write, "model.layers.1.mlp.down_proj.weight"

    def copy_one(self, weights):
        with monkeypatch.context() as patch:
            patch.setattr(RotatedWeights, "changes", lambda _, other: other != name)
            return write(self, weights)

    monkeypatch.setattr(Rotator, "_write", copy_one)
    with pytest.raises(GateError, match=f"{name}, as written, is not the rounding"):
        rotated(checkpoint(), tmp_path)


@pytest.mark.parametrize("samples", [0, 2])
def test_the_whole_model_check_compares_with_the_original(
    samples, checkpoint, tmp_path, monkeypatch
):
    leave_unrotated(monkeypatch, "lm_head.weight")
    monkeypatch.setattr("ray_smooth.gate.rotation.verify_ends", passes)
    with pytest.raises(GateError, match="whole-model check failed"):
        rotated(checkpoint(), tmp_path, stage="all", **{"evaluate.samples": samples})
    assert not (tmp_path / "model").exists()


def passes(*_):
    return {}


def test_the_evaluation_compares_with_the_original_and_the_export_keeps_its_head(
    checkpoint, tmp_path
):
    source = checkpoint("llama-tied-biased", "bfloat16")
    settings = {"stage": "all", "evaluate.samples": 2, "export": True, "quant.rounding": "gptq"}
    plain = stages.run(source, tmp_path / "plain", **settings).summary["quality"]
    result = rotated(source, tmp_path / "out", **settings)

    assert result.summary["quality"]["original"] == plain["original"]
    assert result.summary["quality"]["quantized"] == plain["quantized"]
    error = tiny.logits(tiny.load(result.quantized)) - original_logits(source)
    assert error.norm() < 0.05 * original_logits(source).norm()


@pytest.mark.parametrize(
    "scheme", ["int8_dynamic", "w4a16", "w4a8", "int8_static", "fp8_dynamic", "nvfp4"]
)
def test_only_a_scheme_that_may_lose_by_rotation_gets_an_unrotated_twin(scheme, checkpoint):
    job = stages.plan(checkpoint(), rotate=True, quant=scheme, **{"evaluate.samples": 1})
    assert needs_twin(job) == (scheme in ("int8_static", "fp8_dynamic", "nvfp4"))


def test_a_quantized_source_is_decoded_and_rotated(checkpoint, tmp_path):
    settings = {"export": True, "quant": "fp8_dynamic", "stage": "convert"}
    source = stages.run(checkpoint(), tmp_path / "first", **settings).quantized
    decoded = stages.run(source, tmp_path / "decoded", stage="convert").model
    result = rotated(source, tmp_path / "out", **settings)
    tiny.assert_same_logits(tiny.load(result.model), original_logits(decoded))


def test_running_again_redoes_only_what_is_missing(checkpoint, tmp_path):
    source, out = shutil.copytree(checkpoint(), tmp_path / "source"), tmp_path / "out"
    rotated(source, out)
    expected = command.results(out)

    def again(**settings):
        workers = stages.InProcess()
        rotated(source, out, workers=workers, **settings)
        return {name.split()[0] for name in workers.ran}

    assert again() == set()
    shutil.rmtree(out / "rotated")
    assert again() == {"rotate", "gate", "verify"}
    assert command.results(out) == expected
    (source / "LICENSE").write_text("A model.")
    assert again() == set()
    assert (out / "model/LICENSE").read_text() == "A model."
    with pytest.raises(SmoothError, match=r"rotated with other settings \(changed: seed\)"):
        again(seed=1)
    with pytest.raises(SmoothError, match="holds a finished model of other settings"):
        stages.run(source, out, stage="convert")
    assert "calibrate" in again(seed=1, overwrite=True)


def test_an_interrupted_rotation_goes_on_to_the_same_bytes(checkpoint, tmp_path):
    source = tiny.save(tiny.build("llama"), tmp_path / "source", max_shard_size="400KB")
    rotated(source, tmp_path / "whole", stage="calibrate")

    first, second = stages.Killed("rotate model.layers.1"), stages.InProcess()
    with pytest.raises(KeyboardInterrupt):
        rotated(source, tmp_path / "out", workers=first)
    assert not list((tmp_path / "out").rglob("config.json"))
    rotated(source, tmp_path / "out", workers=second, stage="calibrate")
    assert set(first.ran) - set(second.ran) == {"rotate model.layers.0"}
    assert command.contents(tmp_path / "out/rotated") == command.contents(
        tmp_path / "whole/rotated"
    )


def test_statistics_serve_only_their_own_basis(checkpoint, tmp_path):
    source, turned, plain = checkpoint(), tmp_path / "turned", tmp_path / "plain"
    expected = rotated(source, turned).model
    stages.run(source, plain, stage="calibrate")
    found = rotated(source, tmp_path / "again", stats=turned).model
    assert command.contents(found) == command.contents(expected)
    for settings, cure in [
        ({"stats": turned}, "rotate=true seed=0"),
        ({"stats": turned, "rotate": True, "seed": 1}, "rotate=true seed=0"),
        ({"stats": plain, "rotate": True}, "rotate=false"),
        ({"scales": "theirs.json", "rotate": True}, "of the unrotated model"),
    ]:
        with pytest.raises(SmoothError, match=cure):
            stages.plan(source, **settings)


def test_a_sweep_rotates_and_calibrates_once(checkpoint, main, in_process, tmp_path):
    settings = [f"model={checkpoint()}", "output_dir=out", "engine=transformers", *command.SMALL]
    main("-m", *settings, "rotate=true", "stage=search", "smooth.alpha=0.4,0.6")
    runs = json.loads((tmp_path / "out/sweep.json").read_text())["runs"]
    assert [run.get("error") for run in runs] == [None, None]
    assert (
        in_process.ran.count("gate rotated ends") == in_process.ran.count("calibrate chunk 0") == 1
    )


PREDICTORS = {  # their layer, what holds their other modules, and those modules' names
    "deepseek_v3": ("model.layers.2", "model.layers.2", "enorm hnorm eh_proj shared_head.norm"),
    "hy_v3": ("model.layers.3", "model.layers.3", "enorm hnorm eh_proj final_layernorm"),
    "qwen3_next": ("mtp.layers.0", "mtp", "pre_fc_norm_embedding pre_fc_norm_hidden fc norm"),
}


@pytest.mark.parametrize("name", PREDICTORS)
@torch.no_grad()
def test_a_prediction_layer_drafts_as_before_where_that_can_be_exact(name, tmp_path):
    """It is exact if the last norms' weights differ only in sign. The layer is the model's last."""
    layer, owner, modules = PREDICTORS[name]
    names = [f"{owner}.{module}.weight" for module in modules.split()]
    model, offset = tiny.build(name), float(name == "qwen3_next")
    model.model.norm.weight.copy_(3 * torch.randn(128).sign() - offset)
    last = f"model.layers.{len(model.model.layers) - 1}."

    def add(tensors):
        copies = {n: x.clone() for n, x in tensors.items() if n.startswith(last)}
        tensors |= {n.replace(last, f"{layer}."): x for n, x in copies.items()}
        own = torch.rand(128), torch.rand(128), torch.randn(128, 256) / 16
        tensors |= dict(zip(names, [*own, tensors["model.norm.weight"].clone()], strict=True))

    def drafts(folder):
        whole, tensors, ids = tiny.load(folder), tiny.tensors(folder), tiny.token_ids()
        for own in filter(lambda n: n.startswith(last), list(tensors)):
            assert torch.equal(tensors[own], tensors[own.replace(last, f"{layer}.")])
        seen, block = {}, whole.model.layers[-1]
        with block.register_forward_pre_hook(lambda _, a, k: seen.update(k), with_kwargs=True):
            hidden = whole.model(ids, use_cache=False).last_hidden_state
        predictor = MtpLayer(whole.config, lambda *_: block, type(whole.model.norm), 0)
        for module, own in zip(("enorm", "hnorm", "eh_proj", "post_norm"), names, strict=True):
            getattr(predictor, module).weight.copy_(tensors[own])
        return whole.lm_head(predictor(whole.model.embed_tokens(ids.roll(-1, 1)), hidden, **seen))

    source = edited(tiny.save(model, tmp_path / "plain"), tmp_path / "source", add)
    result = rotated(source, tmp_path / "out", stage="calibrate")
    torch.testing.assert_close(drafts(tmp_path / "out/rotated"), drafts(source), atol=1e-4, rtol=0)
    assert any("fewer of their drafts may be accepted" in note for note in result.summary["notes"])
