"""What a job does with no settings: it gives its best, and publishes nothing that is bad."""

import datetime
import json
import shutil
import signal
import sys

import pytest
import torch

from ray_smooth import SmoothError, SmoothQuantConfig, api
from ray_smooth.corpus import clock
from ray_smooth.evaluation.predictions import is_worse
from ray_smooth.pipeline import Shared
from ray_smooth.settings.schema import compose
from ray_smooth.smoothing import choose
from tests import command, stages, tiny
from tests.marks import in_ci
from tests.test_checkpoints import edit_json, edited
from tests.test_corpus import chat, lines
from tests.test_reuse import redone
from tests.test_unseen_text import words

JUDGED = {"evaluate.samples": 4, "evaluate.length": 128}


def loads(folder):
    return [path for path in folder.rglob("config.json") if path.parent.name != "rotated"]


def test_with_no_settings_the_export_is_written_with_gptq_and_judged_on_16_sequences(
    checkpoint, tmp_path
):
    (tmp_path / "a.jsonl").write_text(lines([{"text": words(6, n)} for n in range(150)]))
    given = {
        "model": checkpoint(),
        "output_dir": tmp_path / "out",
        "data.path": tmp_path / "a.jsonl",
    }
    result = api.run(compose(given | {"engine": "transformers"}), Shared(stages.InProcess()))

    assert tiny.tensors(result.quantized)["model.layers.0.mlp.up_proj.weight"].dtype == torch.int8
    assert [one["rounding"] for one in result.summary["schemes"]] == ["gptq"]
    assert result.summary["quality"]["sequences"] == 16
    assert str(result).endswith(f"vllm serve {result.quantized}")


@pytest.mark.parametrize(
    "name", in_ci(["deepseek_v3", "gpt_oss", "mbart", "qwen3_5"], tiny.FAMILIES)
)
def test_each_family_gains_by_default_and_is_exported_or_told_why_not(name, checkpoint, tmp_path):
    summary = stages.by_default(checkpoint(name), tmp_path, **JUDGED).summary
    assert summary["quality"]["smoothed"]["kl"] < summary["quality"]["quantized"]["kl"]
    assert ("no_export" in summary) == name.startswith(("gpt2", "gpt_oss"))
    assert (tmp_path / "quantized/config.json").exists() != ("no_export" in summary)


def test_a_model_that_cannot_be_exported_says_why_and_is_refused_only_on_demand(
    checkpoint, tmp_path
):
    result = stages.by_default(checkpoint("gpt2"), tmp_path)
    assert (result.model, result.quantized) == (tmp_path / "model", None)
    assert "No export:  compressed-tensors has no form for transposed weights" in str(result)
    with pytest.raises(SmoothError, match="no form for transposed weights"):
        stages.by_default(checkpoint("gpt2"), tmp_path, export=True)


@pytest.mark.parametrize("stage", ["all", "convert"])
def test_a_broken_model_is_not_published(stage, checkpoint, tmp_path):
    source = edited(checkpoint(), tmp_path / "source", lambda t: t["lm_head.weight"].mul_(600))
    settings = JUDGED | {"quant": "nvfp4", "stage": stage}
    with pytest.raises(SmoothError, match=r"above evaluate\.max_kl=1, so this run published no"):
        stages.by_default(source, tmp_path / "out", **settings)
    assert not loads(tmp_path / "out")
    assert stages.by_default(
        source, tmp_path / "out", **settings, **{"evaluate.max_kl": None}
    ).quantized


def test_scales_that_the_job_chose_must_not_make_the_model_worse(checkpoint, tmp_path, monkeypatch):
    real = choose.search_sites

    def spoilt(*arguments):
        results = real(*arguments)
        for result in results:
            result.scale[::2] *= 300
        return results

    monkeypatch.setattr("ray_smooth.stages.search.search_sites", spoilt)
    with pytest.raises(SmoothError, match="without smoothing, so this run published no checkpoint"):
        stages.by_default(checkpoint(), tmp_path / "out", **JUDGED)
    assert not loads(tmp_path / "out")
    allowed = stages.by_default(
        checkpoint(), tmp_path / "out", **JUDGED, **{"evaluate.require_gain": False}
    )
    pinned = stages.by_default(
        checkpoint(), tmp_path / "pinned", SmoothQuantConfig(alpha=0.5), **JUDGED
    )
    assert "WORSE" in str(allowed)
    assert allowed.quantized
    assert "WORSE" in str(pinned)
    assert pinned.quantized


@pytest.mark.parametrize(
    ("ours", "theirs", "worse"),
    [
        ([1.2, 12, 120, 1200], [1, 10, 100, 1000], False),  # one sequence holds all the loss
        ([1.3, 2.6, 3.9, 2.6], [1, 2, 3, 2], True),  # only a paired interval can see this
        ([1.09] * 4, [1] * 4, False),
        ([0.5, 2.5, 0.6, 1.4], [1] * 4, False),
        ([1.2], [1], True),
        ([20, 5], [1, 1], True),  # two sequences give a very wide interval
    ],
)
def test_worse_means_by_over_a_tenth_beyond_the_paired_interval(ours, theirs, worse):
    def row(one, other):
        return {"tokens": 9, "smoothed": {"kl": one}, "quantized": {"kl": other}}

    whole = row(*(sum(side) / len(side) for side in (ours, theirs)))
    assert is_worse(whole | {"sequences": list(map(row, ours, theirs))}) == worse


@pytest.mark.parametrize("quant", ["nvfp4a16", "fp8_static"])
def test_a_rotation_that_does_harm_fails_against_the_unrotated_model(quant, checkpoint, tmp_path):
    def quieten(tensors):  # a rotation spreads the noise of these loud channels over all the others
        tensors["model.embed_tokens.weight"][:, :16] *= 30
        for name, tensor in tensors.items():
            if name.endswith(
                (
                    "q_proj.weight",
                    "k_proj.weight",
                    "v_proj.weight",
                    "gate_proj.weight",
                    "up_proj.weight",
                    "lm_head.weight",
                )
            ):
                tensor[:, :16] = 0
                tensor *= 4

    source, settings = edited(checkpoint(), tmp_path / "source", quieten), JUDGED | {"quant": quant}
    plain = stages.by_default(source, tmp_path / "plain", **settings).summary["quality"]

    with pytest.raises(
        SmoothError, match=f"against {plain['smoothed']['kl']:.4g} with rotate=false"
    ):
        stages.by_default(source, tmp_path / "out", rotate=True, **settings)

    assert not loads(tmp_path / "out")
    figures = json.loads((tmp_path / "out/evaluation.json").read_text())
    assert figures["quantized"]["kl"] == pytest.approx(plain["quantized"]["kl"], 0.2)
    assert stages.by_default(
        source, tmp_path / "out", rotate=True, **settings, **{"evaluate.require_gain": False}
    ).quantized


def test_a_doubtful_rotation_is_refused_where_its_twin_cannot_run(checkpoint, tmp_path):
    settings = JUDGED | {"quant": "fp8_dynamic", "rotate": True}
    stages.run(checkpoint(), tmp_path / "out/unrotated", stage="calibrate", rotate=True)
    with pytest.raises(SmoothError, match="with stats= the job cannot compare itself"):
        stages.run(checkpoint(), tmp_path / "other", stats=tmp_path / "out/unrotated", **settings)
    with pytest.raises(SmoothError, match="unrotated exists, and ray-smooth has no record"):
        stages.run(checkpoint(), tmp_path / "out", **settings)


def test_a_sweep_of_another_rounding_keeps_its_statistics_and_scales(checkpoint, main, in_process):
    line = ["-m", f"model={checkpoint()}", "output_dir=out", "smooth.alpha=0.4,0.6"]
    line += ["engine=transformers", "data.samples=4", "evaluate.samples=1"]
    main(*line, "export=false", "quant.rounding=nearest")
    in_process.ran.clear()
    assert "Winner:     vllm serve" in main(*line)
    assert not [name for name in in_process.ran if name.startswith(("calibrate", "search"))]


def test_statistics_of_other_weights_are_refused_unless_they_are_asked_for(checkpoint, tmp_path):
    stages.by_default(checkpoint(), tmp_path / "first", stage="calibrate")
    settings, workers = {"stats": tmp_path / "first", "quant": "int8_static"}, stages.InProcess()
    name = "model.layers.1.mlp.up_proj.weight"
    tuned = edited(checkpoint(), tmp_path / "tuned", lambda t: t[name][-1].mul_(2))

    with pytest.raises(SmoothError, match=r"other weights.*stats_from_other_weights=true"):
        stages.by_default(tuned, tmp_path / "out", workers=workers, **settings)

    assert workers.ran == []
    assert stages.by_default(
        tuned, tmp_path / "out", stats_from_other_weights=True, **settings
    ).quantized
    copy = shutil.copytree(checkpoint(), tmp_path / "copy", copy_function=shutil.copyfile)
    assert stages.by_default(copy, tmp_path / "same", **settings).quantized


@pytest.mark.parametrize(
    ("quant", "rounding"), [("int8_dynamic", "nearest"), ("nvfp4_experts", "gptq_4bit")]
)
def test_a_stored_export_of_another_rounding_names_the_setting_that_keeps_it(
    quant, rounding, checkpoint, tmp_path
):
    earlier = {"quant": quant, "quant.rounding": rounding}
    stages.by_default(checkpoint("qwen3_moe"), tmp_path, **earlier)
    with pytest.raises(SmoothError, match=f"To keep it, set quant.rounding={rounding}\\."):
        stages.by_default(checkpoint("qwen3_moe"), tmp_path, quant=quant)
    assert redone(stages.by_default(checkpoint("qwen3_moe"), tmp_path, **earlier)) == []


@pytest.mark.parametrize("recorded", [True, False])
def test_a_run_keeps_its_first_date(recorded, checkpoint, tmp_path, monkeypatch):
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    template = "{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    (source / "chat_template.jinja").write_text(template)
    (tmp_path / "a.jsonl").write_text(
        lines([{"messages": chat(words(5, n), "b")} for n in range(16)])
    )
    settings = JUDGED | {"data.path": tmp_path / "a.jsonl"}
    first = stages.by_default(source, tmp_path / "out", **settings)
    if not recorded:  # as format 2 stored it
        (tmp_path / "out/.started.json").unlink()

    class Tomorrow(datetime.datetime):
        @classmethod
        def now(cls):
            return datetime.datetime.now() + datetime.timedelta(days=1)

    monkeypatch.setattr(clock, "datetime", Tomorrow)
    assert redone(stages.by_default(source, tmp_path / "out", **settings)) == []
    fresh = stages.by_default(source, tmp_path / "fresh", **settings)
    assert fresh.summary["quality"]["digest"] != first.summary["quality"]["digest"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", in_ci(["qwen2_vl"], ["qwen2_5_vl"]))
def test_either_naming_of_a_multimodal_checkpoint_gives_the_same_model(
    name, stream, checkpoint, tmp_path
):
    source = tiny.save(tiny.build(name), tmp_path / "source", save_original_format=False)
    assert any(tensor.startswith("model.visual.") for tensor in tiny.tensors(source))
    found, expected = (
        tiny.snapshot(
            tiny.load(
                stages.by_default(
                    model, tmp_path / folder, export=False, **{"engine.stream": stream}
                ).model
            )
        )
        for model, folder in ((source, "new"), (checkpoint(name), "old"))
    )
    assert not tiny.changed(found, expected)


def test_the_tensors_decide_whether_a_model_is_quantized(checkpoint, tmp_path):
    stale = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    source = shutil.copytree(checkpoint(), tmp_path / "source")
    edit_json(source / "config.json", quantization_config=stale)

    result = stages.by_default(source, tmp_path / "out")

    tiny.assert_same_logits(tiny.load(result.model), tiny.logits(tiny.load(checkpoint())))
    assert "bitsandbytes" not in (result.quantized / "config.json").read_text()
    packed = {"model.layers.0.mlp.up_proj.weight.absmax": torch.ones(4)}
    with pytest.raises(SmoothError, match="already quantized, in bitsandbytes"):
        stages.plan(edited(source, tmp_path / "packed", lambda tensors: tensors.update(packed)))


@pytest.mark.parametrize(
    ("key", "most"),
    [("calibrate.rows", 2**18), ("calibrate.expert_rows", 2**18), ("search.steps", 1000)],
)
def test_a_size_that_is_too_large_gets_its_limit(key, most):
    assert compose({key: most})
    with pytest.raises(SmoothError, match=f"{key}=1000000000 is not valid: .* equal to {most}"):
        compose({key: 10**9})


@pytest.mark.parametrize(
    "key",
    [
        "data.samples",
        "data.length",
        "evaluate.samples",
        "evaluate.length",
        "calibrate.percentile_stride",
        "quant.group_size",
    ],
)
def test_a_huge_count_that_only_sets_a_limit_runs(key, checkpoint, tmp_path):
    (tmp_path / "a.txt").write_text(words(400, 0))
    settings = JUDGED | {"data.path": tmp_path / "a.txt", "calibrate.percentile": 99, key: 10**9}
    assert stages.by_default(
        checkpoint(num_hidden_layers=1), tmp_path / "out", **settings
    ).quantized


def test_a_rerun_clears_what_a_kill_left_and_nothing_of_the_users(checkpoint, tmp_path):
    stages.by_default(checkpoint(), tmp_path)
    (tmp_path / ".mine.tmp").write_text("mine")
    before = set(tmp_path.rglob("*"))
    for stage in ("calibrate", "search", "round", "convert", "publish"):
        (tmp_path / ".unverified" / stage).mkdir(parents=True)
        (tmp_path / ".unverified" / stage / "journal.json").touch()
    (tmp_path / f".summary.json.{'0' * 32}.tmp").touch()
    assert redone(stages.by_default(checkpoint(), tmp_path)) == []
    assert set(tmp_path.rglob("*")) == before


SWALLOWS = """
import os, signal, time
from ray_smooth.cli import main as cli

class Reference:
    def __del__(self):
        os.kill(os.getpid(), {number})
        time.sleep(1)

def run():
    try:
        Reference()
        time.sleep(30)
    finally:
        time.sleep(1.2)
        print("cleaned up")

signal.signal(signal.SIGINT, signal.default_int_handler)
cli._run = run
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finalizer_still_ends_the_command(number):
    done = command.run(command=[sys.executable, "-c", SWALLOWS.format(number=int(number))])
    assert (done.returncode, done.stdout) == (128 + number, "cleaned up\n")
