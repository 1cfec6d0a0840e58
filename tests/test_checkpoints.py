"""Checkpoints as users have them, and the faults that other tools make with them."""

import errno
import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from ray_smooth import SmoothError, SmoothQuantConfig
from ray_smooth.checkpoint import shards, writer
from ray_smooth.checkpoint.source import INDEX
from tests import stages, tiny
from tests.command import contents


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def edited(source, folder, change):
    shutil.copytree(source, folder)
    tensors = tiny.tensors(folder)
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_shards_give_the_same_tensors_as_one_file_and_keep_their_names(
    checkpoint, tmp_path, monkeypatch
):
    sharded = tiny.save(tiny.build("llama"), tmp_path / "sharded", max_shard_size="200KB")
    stages.smooth(sharded, tmp_path / "many")
    monkeypatch.setattr(shards, "_MIN_PIECE_BYTES", 1)
    job, _, _ = stages.smooth(checkpoint(), tmp_path / "one")

    assert len(job.weights.shards.pieces()) > 4
    assert len(list(sharded.glob("*.safetensors"))) > 4
    assert files(tmp_path / "many/model") == files(sharded)
    assert not tiny.changed(
        tiny.tensors(tmp_path / "one/model"), tiny.tensors(tmp_path / "many/model")
    )
    tiny.assert_same_logits(tiny.load(tmp_path / "many/model"), tiny.logits(tiny.load(sharded)))


def test_a_tied_head_stays_absent_and_extra_layers_are_copied(checkpoint, tmp_path):
    tied = checkpoint("llama-tied-biased", "bfloat16")
    source = edited(tied, tmp_path / "source", tiny.add_prediction_layer)
    stages.smooth(source, tmp_path)

    before, after = tiny.tensors(source), tiny.tensors(tmp_path / "model")
    assert "lm_head.weight" not in after
    assert {name.split(".")[2] for name in tiny.changed(before, after)} == {"0", "1"}
    assert {tensor.dtype for tensor in after.values()} == {torch.bfloat16}


def test_a_checkpoint_without_the_base_prefix_is_smoothed(checkpoint, tmp_path):
    source = tiny.save(tiny.build("gpt2").transformer, tmp_path / "source")
    job, _, _ = stages.smooth(source, tmp_path, SmoothQuantConfig(include=["transformer.h.1"]))
    assert {planned.site.layer.name for planned in job.plan.applied} == {"h.1"}
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(source)))


@pytest.mark.parametrize("alpha", ["auto", 0.0, 1.0])
def test_dead_channels_and_zero_columns_give_finite_weights(alpha, checkpoint, tmp_path):
    def kill(tensors):
        tensors["model.layers.0.input_layernorm.weight"][5] = 0
        tensors["model.layers.0.mlp.up_proj.weight"][:150] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:, 7] = 0
        tensors["model.layers.1.self_attn.o_proj.weight"].zero_()

    source = edited(checkpoint(), tmp_path / "source", kill)
    stages.smooth(source, tmp_path, SmoothQuantConfig(alpha=alpha))

    assert all(tensor.isfinite().all() for tensor in tiny.tensors(tmp_path / "model").values())
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(source)))


def test_large_scales_are_bounded_for_float16(checkpoint, tmp_path):
    def stretch(tensors):
        tensors["model.layers.0.input_layernorm.weight"][5] = 200
        tensors["model.layers.0.self_attn.v_proj.weight"][0, 5] = 900

    source = edited(checkpoint("llama", "float16"), tmp_path / "source", stretch)
    config = SmoothQuantConfig(alpha=1.0, only_appliers=["ln_to_qkv"])
    _, stats, scales = stages.smooth(source, tmp_path, config, **{"engine.dtype": "float32"})

    absmax = torch.from_numpy(stats["model.layers.0.self_attn.q_proj.input"].absmax)
    assert 900 * absmax[5] / absmax.log().mean().exp() > 65504
    assert 1 < scales["model.layers.0.self_attn:ln_to_qkv"][5] < 65504 / 900
    assert all(tensor.isfinite().all() for tensor in tiny.tensors(tmp_path / "model").values())


def test_powers_of_two_keep_a_bfloat16_model_bit_exact(checkpoint, tmp_path):
    source = checkpoint("llama", "bfloat16")
    stages.smooth(source, tmp_path, **{"search.power_of_two": True})
    assert tiny.changed(tiny.tensors(source), tiny.tensors(tmp_path / "model"))
    assert torch.equal(
        *(tiny.logits(tiny.load(f).bfloat16()) for f in (source, tmp_path / "model"))
    )


def test_a_nan_that_calibration_never_meets_is_refused_by_name(checkpoint, tmp_path):
    source = edited(
        checkpoint(), tmp_path / "source", lambda t: t["lm_head.weight"][3].fill_(torch.nan)
    )
    with pytest.raises(SmoothError, match=r"lm_head\.weight holds a NaN"):
        stages.smooth(source, tmp_path)


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("name", "applier"), [("gpt_neox", "vo"), ("phi3", "down")])
def test_per_tensor_weights_keep_the_step_of_a_fused_source(
    name, applier, power_of_two, checkpoint, tmp_path
):
    settings = {"quant.weights.granularity": "tensor", "search.power_of_two": power_of_two}
    config = SmoothQuantConfig(only_appliers=[applier], alpha=0.3)
    job, _, _ = stages.smooth(checkpoint(name), tmp_path, config, **settings)

    before, after = tiny.tensors(checkpoint(name)), tiny.tensors(tmp_path / "model")
    for planned in job.plan.applied:
        fused = planned.site.sources[0].tensor
        assert not torch.equal(before[fused], after[fused])
        assert 0.5 < after[fused].abs().max() / before[fused].abs().max() < 1 + 1e-6


@pytest.mark.parametrize("every", [1, 60_000])
def test_a_write_that_fails_in_the_background_fails_the_piece(
    every, checkpoint, tmp_path, monkeypatch
):
    failures = [OSError(errno.EIO, "lost")]  # Linux reports it to one call only

    def sync(_):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fdatasync", sync)
    monkeypatch.setattr(writer, "_SYNC_BYTES", every)
    source = stages.plan(checkpoint()).weights.shards
    writer.create_shards(source, tmp_path)
    target, name = replace(source, folder=tmp_path), "lm_head.weight"

    def write():
        with writer.writing(target) as shard:
            for offset in range(0, 100_000, 1000):
                shard.put_bytes(name, source.read_bytes(name, offset, 1000), offset)

    with pytest.raises(OSError, match="lost"):
        write()


def as_bin(source, folder, count):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state = tiny.load(source).half().state_dict()  # a tied head is there twice
    names = {name: f"pytorch_model-{n % count}.bin" for n, name in enumerate(state)}
    for file in set(names.values()):
        own = {name: state[name] for name in names if names[name] == file}
        torch.save(own, folder / (file if count > 1 else "pytorch_model.bin"))
    if count > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


@pytest.mark.parametrize("count", [1, 3])
def test_bin_weights_are_smoothed_into_safetensors(count, checkpoint, tmp_path):
    old = as_bin(checkpoint("llama-tied-biased", "float16"), tmp_path / "old", count)
    stamps = set()
    for _ in range(2):
        stages.run(old, tmp_path, stage="convert")
        stamps.add(json.loads((tmp_path / "gate.json").read_text())["inputs"]["model"])
    stages.smooth(checkpoint("llama-tied-biased", "float16"), tmp_path / "expected")

    found, expected = (tiny.tensors(f / "model") for f in (tmp_path, tmp_path / "expected"))
    assert not tiny.changed(expected, {name: found[name] for name in expected})
    assert not [name for name in files(tmp_path / "model") if ".bin" in name]
    assert len(stamps) == 1
    assert not (tmp_path / ".converted").exists()


def test_code_in_a_bin_file_is_not_run(main, checkpoint, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"x": Payload()}, as_bin(checkpoint(), tmp_path / "m", 1) / "pytorch_model.bin")
    assert "holds code beside its weights" in main("model=m", "stage=plan")
    assert not (tmp_path / "ran").exists()


def test_a_read_only_cache_of_links_gives_real_files(checkpoint, tmp_path):
    blobs, snapshot = shutil.copytree(checkpoint(), tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
        blob.chmod(0o444)
    snapshot.chmod(0o555)
    before = contents(snapshot)

    stages.smooth(snapshot, tmp_path)

    assert contents(snapshot) == before
    assert files(tmp_path / "model") == files(snapshot)
    assert all(
        not p.is_symlink() and p.stat().st_mode & 0o200 for p in (tmp_path / "model").iterdir()
    )


REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
Path({mark!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaModel):
    config_class = OwnConfig
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""
OWN_FAMILY = """
from dataclasses import replace
from ray_smooth.plan.families import llama
ARCHITECTURE = replace(llama.ARCHITECTURE, model_types=["own"])
"""


def test_remote_code_runs_only_when_it_is_trusted(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    source, mark = shutil.copytree(checkpoint(), tmp_path / "source"), tmp_path / "ran"
    (source / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    (tmp_path / "family.py").write_text(OWN_FAMILY)
    classes = {
        f"Auto{k}": f"own.Own{k.replace('ModelFor', 'For')}"
        for k in ("Config", "Model", "ModelForCausalLM")
    }
    edit_json(source / "config.json", model_type="own", auto_map=classes)
    config = SmoothQuantConfig(architecture=tmp_path / "family.py")
    with pytest.raises(SmoothError, match="trust_remote_code=true"):
        stages.plan(source, config)
    assert not mark.exists()

    job, _, _ = stages.smooth(
        source, tmp_path, config, trust_remote_code=True, **{"evaluate.samples": 1}
    )

    assert mark.exists()
    assert stages.evaluate(job, tmp_path)["smoothed"]["kl"] < 0.01
    stages.smooth(checkpoint(), tmp_path / "expected")
    assert not tiny.changed(*(tiny.tensors(f / "model") for f in (tmp_path, tmp_path / "expected")))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def as_index(folder, weight_map):
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: truncate(f / "model.safetensors"), "model.safetensors is truncated"),
        (
            lambda f: (f / "model.safetensors").write_text(
                "version https://git-lfs.github.com/spec/v1"
            ),
            "Git LFS",
        ),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (
            lambda f: as_index(f, {"a": "shard.safetensors"}),
            "puts a in shard.safetensors, which lacks it",
        ),
        (lambda f: as_index(f, {"a": "../shard.safetensors"}), "not a file in its folder"),
        (
            lambda f: edit_json(f / "config.json", num_hidden_layers=3),
            r"no tensor model\.layers\.2\.",
        ),
        (
            lambda f: edit_json(f / "config.json", num_key_value_heads=4),
            "disagrees with the tensors",
        ),
        (
            lambda f: edit_json(f / "config.json", model_type="mamba"),
            "Cannot discover the folds of 'mamba'",
        ),
        (
            lambda f: save_file(
                {"a.weight": torch.ones(2, 2, dtype=torch.int8)}, f / "model.safetensors"
            ),
            "already quantized: a.weight is stored as I8",
        ),
        (lambda f: [path.unlink() for path in f.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_checkpoint_is_refused_while_planning(damage, message, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    damage(source)
    with pytest.raises(SmoothError, match=message):
        stages.plan(source)
