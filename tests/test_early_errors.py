"""Inputs that must give a result, or a clear error before any worker starts."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ray_smooth import SmoothQuantConfig, smooth_module
from ray_smooth.actors.embedded import private_environment
from tests import command, stages, tiny
from tests.test_checkpoints import edit_json, edited

FAST = ["engine=transformers", *command.SMALL, "stage=search"]


def test_a_mixture_that_outputs_its_router_logits_runs(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("mixtral"), tmp_path / "source")
    edit_json(source / "config.json", output_router_logits=True, output_hidden_states=True)
    result = stages.run(source, tmp_path / "out", **{"evaluate.samples": 1})
    assert result.summary["quality"]["smoothed"]["kl"] < 0.01
    assert json.loads((result.model / "config.json").read_text())["output_router_logits"]


def without(name):
    def change(folder):
        edited(folder.rename(folder.with_name("whole")), folder, lambda tensors: tensors.pop(name))

    return change


def other_weights(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def adapter_only(folder):
    (folder / "config.json").rename(folder / "adapter_config.json")
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without("lm_head.weight"), "lacks lm_head.weight"),
        (without("model.norm.weight"), "lacks model.norm.weight"),
        (lambda f: edit_json(f / "config.json", vocab_size=300), "vocab_size"),
        (
            lambda f: edit_json(f / "config.json", intermediate_size=64),
            "other shapes than its config",
        ),
        (other_weights, "sets transformers_weights='tuned.safetensors'"),
        (lambda f: (f / "vocab.json").symlink_to("gone"), "vocab.json is a link to nothing"),
        (adapter_only, "has an adapter"),
    ],
    ids=["head", "norm", "vocabulary", "mlp", "transformers_weights", "link", "adapter"],
)
def test_a_model_that_cannot_be_finished_is_refused_by_name(
    change, message, main, in_process, checkpoint, tmp_path, monkeypatch
):
    change(shutil.copytree(checkpoint(), tmp_path / "m"))
    monkeypatch.setattr(in_process, "begin", lambda *_: pytest.fail("The workers were started"))
    assert message in main("model=m", "output_dir=out", "engine=transformers")


def test_the_usual_name_in_transformers_weights_and_a_dead_link_to_other_weights_pass(
    checkpoint, tmp_path
):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    edit_json(source / "config.json", transformers_weights="model.safetensors")
    (source / "pytorch_model.bin").symlink_to("gone")
    assert stages.run(source, tmp_path / "out", stage="convert").model


@pytest.mark.parametrize("sweep", [[], ["-m"]])
@pytest.mark.parametrize("url", ["s3://b/out", "gs://b/out"])
def test_a_url_as_the_output_folder_is_refused_with_the_cure(
    url, sweep, main, in_process, checkpoint, tmp_path
):
    assert "is a URL. Give a folder" in main(
        *sweep, f"model={checkpoint()}", f"output_dir={url}", *FAST
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "2026_12_26",
        "données",
        "007",
        "1.10",
        "1e3",
        "true",
        "a b",
        "run[1]",
        "it's",
        "a,b",
        "x=1",
        "12",
    ],
)
def test_a_folder_is_taken_as_typed(name, main, checkpoint, tmp_path):
    main(f"model={checkpoint()}", f"output_dir={name}", "stage=plan")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_home_folder_a_sweep_and_hydras_own_syntax_are_taken_as_meant(
    main, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, alpha in (("r.yaml", 0.3), ("é.yaml", 0.4)):
        Path(name).write_text(f"alpha: {alpha}")
    plan = [f"model={checkpoint()}", "stage=plan"]

    main(*plan, "output_dir='in quotes'", "smooth.file=~/r.yaml", "data.path=null")
    main(*plan, "output_dir=seed-${seed}", "smooth.file=é.yaml")
    main("-m", *plan, "output_dir=2026_12", "smooth.file=~/r.yaml,é.yaml")

    alphas = {
        str(path.parent): json.loads(path.read_text())["applied"][0]["alpha"]
        for path in Path().rglob("plan.json")
    }
    assert alphas == {
        "in quotes": 0.3,
        "seed-0": 0.4,
        "2026_12/smooth.file-r.yaml": 0.3,
        "2026_12/smooth.file-é.yaml": 0.4,
    }


def test_the_evaluation_holds_a_block_of_logits_at_a_time(checkpoint, tmp_path, monkeypatch):
    source, largest = checkpoint(vocab_size=49_152, hidden_size=32), []
    (tmp_path / "long.txt").write_text(" ".join(map(str, range(1000))))
    long = {"evaluate.path": tmp_path / "long.txt", "evaluate.length": 1024, "evaluate.samples": 1}

    with torch.nn.modules.module.register_module_forward_hook(
        lambda _, args, y: largest.append(y.numel()) if torch.is_tensor(y) else None
    ):
        result = stages.run(source, tmp_path / "out", write_model=False, **long)

    ids = torch.tensor(stages.plan(source, **long).held_out.chunks[0].streams["source"][0])[
        None
    ].long()
    with torch.no_grad():
        expected = tiny.load(source)(ids, labels=ids).loss.exp()
    assert result.summary["quality"]["original"]["perplexity"] == pytest.approx(
        float(expected), 1e-4
    )
    assert max(largest) < 1024 * 49_152 / 5


def spike_at_first_tokens(model):
    """The first token alone has channel 0, and every expert of layer 0 makes a spike of it."""
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 0
        model.model.embed_tokens.weight[257, 0] = 5
        layer = model.model.layers[0]
        layer.self_attn.o_proj.weight[0] = 0
        layer.mlp.experts.gate_up_proj[:, [0, 64], 0] = 20
    return model


def test_skipping_down_does_not_change_the_norms_scales_of_a_mixture(tmp_path):
    source = tiny.save(spike_at_first_tokens(tiny.build("qwen3_moe")), tmp_path / "source")
    configs = SmoothQuantConfig(), SmoothQuantConfig(skip_appliers=["down"])
    ids = torch.nn.functional.pad(tiny.token_ids(), (1, 0), value=257)

    in_job = [
        stages.smooth(source, tmp_path / str(n), config)[2] for n, config in enumerate(configs)
    ]
    in_memory = [smooth_module(tiny.load(source), [ids], config) for config in configs]

    for scales in (in_job, in_memory):
        assert torch.equal(*(some["model.layers.0.mlp:ln_to_mlp"] for some in scales))


HOLDS_A_HOME = """
import sys
from ray_smooth.actors.embedded import private_environment
with private_environment() as variables:
    print(variables["HOME"], flush=True)
    sys.stdin.read()
"""


def test_a_later_run_clears_a_killed_runs_home_and_no_other(tmp_path, monkeypatch):
    for name in ("HOME", "TMPDIR"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setattr("tempfile.tempdir", None)
    (tmp_path / "HOME/work").mkdir()
    (tmp_path / "HOME/work/thesis.txt").touch()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": command.ROOT}
    line = [sys.executable, "-c", HOLDS_A_HOME]
    with subprocess.Popen(line, **pipes) as killed, subprocess.Popen(line, **pipes) as living:
        homes = [Path(process.stdout.readline().strip()) for process in (killed, living)]
        killed.kill()
        killed.wait()
        assert (homes[0] / "work/thesis.txt").exists()

        with private_environment():
            assert [home.exists() for home in homes] == [False, True]
    assert (tmp_path / "HOME/work/thesis.txt").exists()
