from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from ray_smooth import GateError, SmoothQuantConfig
from ray_smooth.checkpoint.fold import Folds
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.plan.site import APPLIERS, Rope, Slice, Span
from ray_smooth.utils.devices import CPU
from tests import stages, tiny

DTYPES = ["float32", "bfloat16"]


def site_of(job, applier):
    return next(planned.site for planned in job.plan.applied if planned.site.applier == applier)


def planned(model):
    return stages.plan(model, SmoothQuantConfig(only_appliers=APPLIERS))


def random_scale(site):
    width = site.ties.groups * site.ties.head_dim if site.ties else site.sinks[0].span.width
    return torch.rand(width, generator=torch.Generator().manual_seed(0)) * 3 + 0.5


def convert(job, site, scale, folder):
    scales = {site.name: scale}
    stages.convert_sites(job, scales, folder, [site])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("applier", ["ln_to_qkv", "ln_to_mlp"])
def test_a_forgotten_sink_fails(applier, dtype, checkpoint, tmp_path):
    job = planned(checkpoint("llama", dtype))
    site = site_of(job, applier)
    convert(job, site, random_scale(site), tmp_path / "right")
    with pytest.raises(GateError, match=r"model\.layers\.0 computes"):
        convert(job, replace(site, sinks=site.sinks[1:]), random_scale(site), tmp_path / "wrong")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("applier", ["ln_to_qkv", "ln_to_mlp", "down"])
def test_one_channel_that_only_one_side_scales_fails(applier, dtype, checkpoint, tmp_path):
    job = planned(checkpoint("llama", dtype))
    site = site_of(job, applier)
    scale = torch.ones(site.sinks[0].span.width)
    scale[17] = 1.05
    with pytest.raises(GateError, match="computes"):
        convert(job, replace(site, sources=()), scale, tmp_path / "model")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tensor", "factor"),
    [
        ("model.layers.0.mlp.down_proj.weight", 1.01),
        ("model.layers.0.mlp.down_proj.weight", torch.nan),
        ("model.embed_tokens.weight", 1.01),
    ],
)
def test_one_channel_damaged_on_disk_fails(tensor, factor, dtype, checkpoint, tmp_path):
    class Damaging(stages.InProcess):
        def before(self, task):
            if task.name.startswith("verify"):
                target = task.args[0]
                damaged = Weights(target).read(tensor)
                damaged[:, 5] *= factor
                with (target.folder / "model.safetensors").open("r+b") as file:
                    file.seek(target.entries[tensor].start)
                    file.write(damaged.view(torch.uint8).numpy().tobytes())

    job = planned(checkpoint("llama", dtype))
    site = site_of(job, "down")
    scales = {site.name: random_scale(site)}
    with pytest.raises(GateError, match=f"{tensor}, as written to model/model.safetensors, is not"):
        stages.convert_sites(job, scales, tmp_path / "model", [site], Damaging())


def test_a_writer_that_folds_otherwise_than_the_gate_fails(checkpoint, tmp_path, monkeypatch):
    blocks = Folds.apply_in_blocks
    monkeypatch.setattr(
        Folds, "apply_in_blocks", lambda *args: ((n, 1.01 * x) for n, x in blocks(*args))
    )
    job = planned(checkpoint())
    site = site_of(job, "down")
    with pytest.raises(GateError, match="as written, is not the rounding of its fold"):
        stages.convert_sites(
            job,
            {site.name: random_scale(site)},
            tmp_path / "model",
            [site],
            stages.InProcess(1, CPU),
        )


@pytest.mark.parametrize("name", ["bart", "opt-post-norm"])
def test_a_norm_folded_in_a_post_norm_layer_fails(name, checkpoint, tmp_path):
    job = planned(checkpoint(name))
    site = site_of(job, "vo")
    layer, span = site.layer.name, Span(0, 128)
    norm = f"{layer}.self_attn_layer_norm"  # fc1 reads it, but so does the residual
    sources = tuple(Slice(norm, f"{norm}.{part}", None, span) for part in ("weight", "bias"))
    sink = Slice(f"{layer}.fc1", f"{layer}.fc1.weight", -1, span)
    wrong = replace(site, sources=sources, sinks=(sink,), ties=None)

    with pytest.raises(GateError, match=r"computes, by [^,]* at layer \("):
        convert(job, wrong, random_scale(wrong), tmp_path / "model")


def test_a_broken_tie_in_the_slowest_rope_pair_fails(checkpoint, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 5e6}
    model = tiny.build("llama", max_position_embeddings=131072, rope_parameters=rope)
    job = planned(tiny.save(model, tmp_path / "source"))
    site = site_of(job, "qk")
    assert site.ties.rope == Rope(32)
    scale = torch.ones(2, 32)
    scale[:, [15, 31]] = 1.2
    convert(job, site, scale.flatten(), tmp_path / "tied")
    scale[:, 31] = 1
    with pytest.raises(GateError, match="o_proj"):
        convert(job, site, scale.flatten(), tmp_path / "untied")


def test_huge_attention_logits_do_not_fail_an_exact_fold(tmp_path):
    model = tiny.build("qwen2", max_position_embeddings=48)
    attention = model.model.layers[0].self_attn
    with torch.no_grad():
        attention.q_proj.bias[15::16] = attention.k_proj.bias[15::16] = 300
    job = planned(tiny.save(model, tmp_path / "source"))
    site = site_of(job, "ln_to_qkv")

    convert(job, site, random_scale(site), tmp_path / "model")
    with pytest.raises(GateError):
        convert(job, replace(site, sinks=site.sinks[1:]), random_scale(site), tmp_path / "wrong")


def test_a_layer_with_a_missing_tensor_is_not_checked_on_random_weights(checkpoint, tmp_path):
    source = tiny.save(tiny.build("gemma2"), tmp_path / "source")
    tensors = tiny.tensors(source)
    del tensors["model.layers.0.post_feedforward_layernorm.weight"]
    save_file(tensors, source / "model.safetensors")

    with pytest.raises(GateError, match=r"lacks.*post_feedforward_layernorm"):
        planned(source)
