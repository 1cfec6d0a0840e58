"""A second run in the same folder: what it reuses, what it does again, and what it leaves alone."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from ray_smooth import SmoothError, SmoothQuantConfig, load_stats
from ray_smooth.export.selection import Selection
from tests import stages, tiny
from tests.command import contents
from tests.test_checkpoints import edit_json, edited, truncate
from tests.test_damage import mutate, scramble

SETTINGS = {
    "data.path": "text.jsonl",
    "data.samples": 3,
    "data.length": 48,
    "calibrate.rows": 32,
    "evaluate.samples": 1,
    "evaluate.max_kl": 0.9,
    "quant": "int8_static",
    "export": True,
    "stage": "convert",
    "smooth.file": "rules.yaml",
}
OUT, SOURCE = Path("out"), Path("source")
SHARD = "model-00002-of-00002.safetensors"


def run(folder=OUT, **settings):
    return stages.run(SOURCE, folder, **SETTINGS | settings)


def redone(result):
    return [name for name, stage in result.summary["stages"].items() if not stage["reused"]]


def outcome(result, folder):
    """All that a user goes on with."""
    files = {name: contents(folder / name) for name in ("model", "quantized")}
    figures = {key: result.summary.get(key) for key in ("quality", "gate", "whole_model")}
    return files, figures, (result.model.name, result.quantized.name)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    model = tiny.build("llama", hidden_size=32, intermediate_size=48).bfloat16()
    tiny.save(model, root / SOURCE, max_shard_size="40KB")
    (root / SOURCE / "chat_template.jinja").write_text("{{ messages }}")
    (root / SOURCE / "NOTICE.md").write_text("The original's notice")
    records = ({"text": f"Line {number} of the text, " * 3} for number in range(6))
    (root / "text.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (root / "rules.yaml").write_text("alpha: {down: 0.7}\nexclude: [layers.0.self_attn.o_proj]\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        return root, outcome(run(), OUT)


@pytest.fixture(autouse=True)
def fresh(finished, tmp_path, monkeypatch):
    """Works in a copy of the finished run, and returns that run's outcome."""
    shutil.copytree(finished[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return finished[1]


def test_an_untouched_run_is_reused_whole(fresh):
    result = run()
    assert (redone(result), result.summary["notes"]) == ([], [])
    assert outcome(result, OUT) == fresh


def flip(path, place=-3):
    """Change one bit, and keep the file's size and time."""
    data, before = bytearray(path.read_bytes()), path.stat()
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("folder", ["model", "quantized"])
@pytest.mark.parametrize("damage", [Path.unlink, truncate, flip], ids=lambda f: f.__name__)
def test_a_damaged_shard_is_written_again(damage, folder, fresh):
    damage(OUT / folder / SHARD)
    result = run()
    assert redone(result) == ["convert"]
    assert outcome(result, OUT) == fresh


def test_a_large_shard_is_read_again_only_if_its_time_has_changed(fresh, monkeypatch):
    from ray_smooth.utils import files

    monkeypatch.setattr(files, "_TRUSTED_BYTES", 10_000)
    shutil.rmtree(OUT / "model")
    run()
    digest, read = files.file_digest, []
    monkeypatch.setattr(files, "file_digest", lambda path: read.append(path) or digest(path))
    shard = (OUT / "model" / SHARD).resolve()

    assert (redone(run()), shard in read) == ([], False)
    shard.touch()
    assert (redone(run()), shard in read) == ([], True)
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\2")
    assert outcome(run(), OUT) == fresh


@pytest.mark.parametrize(
    "change",
    [
        lambda: edit_json(SOURCE / "generation_config.json", max_new_tokens=7),
        lambda: edit_json(SOURCE / "tokenizer_config.json", padding_side="left"),
        lambda: (SOURCE / "chat_template.jinja").write_text("{{ tools }}"),
        lambda: (SOURCE / "chat_template.jinja").unlink(),
        lambda: (SOURCE / "NOTICE.md").write_text("A new notice"),
        lambda: (SOURCE / "LICENSE").write_text("A new file"),
    ],
    ids=["generation", "tokenizer", "template", "removed", "notice", "added"],
)
def test_changed_small_files_are_copied_again_and_nothing_is_computed(change):
    change()
    workers = stages.InProcess()
    result = stages.run(SOURCE, OUT, workers=workers, **SETTINGS)
    assert workers.ran == []
    assert outcome(result, OUT) == outcome(run("again"), Path("again"))
    assert redone(run()) == []


def test_two_fine_tunes_whose_files_have_one_time_are_told_apart(fresh):
    flip(SOURCE / SHARD, -200)
    with pytest.raises(SmoothError, match=r"other settings \(changed: weights\)"):
        run()
    result = run(overwrite=True)
    assert redone(result) == ["calibrate", "search", "evaluate", "convert"]
    assert outcome(result, OUT) == outcome(run("again"), Path("again")) != fresh


def spoil_scales():
    scales = load((OUT / "scales.safetensors").read_bytes())
    scales["model.layers.1.mlp:down"][:8] *= 200
    save_file(scales, OUT / "scales.safetensors", {"format_version": "1"})
    return scales["model.layers.1.mlp:down"]


def test_all_that_depends_on_edited_scales_is_redone(fresh):
    shutil.rmtree(OUT / "quantized")
    scale, name = spoil_scales(), "model.layers.1.mlp.down_proj.weight"
    with pytest.raises(SmoothError, match=r"above evaluate\.max_kl"):
        run(**{"evaluate.max_kl": 2 * fresh[1]["quality"]["smoothed"]["kl"]})

    result = run()

    expected = tiny.tensors(SOURCE)[name].float() * scale
    model, export = tiny.tensors(result.model), tiny.tensors(result.quantized)
    assert torch.equal(model[name], expected.bfloat16())
    assert torch.equal(export[f"{name}_scale"], expected.abs().amax(1, keepdim=True) / 127.5)
    assert "has changed since the search" in result.summary["notes"][0]
    (OUT / "scales.safetensors").unlink()
    assert outcome(run(), OUT) == fresh


def test_static_fp8_from_before_it_had_headroom_is_exported_and_evaluated_again(monkeypatch):
    folder = Path("fp8")
    with monkeypatch.context() as earlier:
        earlier.setattr(Selection, "static_fp8_taps", [])
        old = outcome(run(folder, quant="fp8_static"), folder)

    result = run(folder, quant="fp8_static")

    assert redone(result) == ["evaluate", "convert"]
    assert outcome(result, folder) == outcome(run("new", quant="fp8_static"), Path("new")) != old
    assert redone(run(folder, quant="fp8_static")) == []


def test_an_export_that_a_run_does_not_ask_for_is_not_passed_off_as_current():
    spoil_scales()
    result = run(export=False)
    assert result.quantized is None
    assert "quantized is of earlier" in result.summary["notes"][-1]


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("gate.json", "convert"),
        ("export.json", "convert"),
        ("search.json", "search"),
        ("stats/manifest.json", "calibrate"),
        ("evaluation.json", "evaluate"),
    ],
)
def test_a_stage_whose_record_is_empty_is_redone(name, stage, fresh):
    (OUT / name).write_bytes(b"")
    result = run()
    assert redone(result) == [stage]
    assert outcome(result, OUT) == fresh
    assert not (OUT / "set-aside").exists()


def test_an_empty_record_does_not_give_up_a_model_of_other_settings():
    (OUT / "gate.json").write_bytes(b"")
    shutil.rmtree(OUT / "quantized")
    with pytest.raises(SmoothError, match="holds a finished model of other settings"):
        run(search="grid")


def test_a_record_of_a_later_release_is_not_taken_for_damage():
    edit_json(OUT / "gate.json", format_version=99)
    with pytest.raises(SmoothError, match="Upgrade ray-smooth"):
        run(overwrite=True)


@pytest.mark.parametrize(
    "name", ["report.html", "summary.json", "plan.json", "evaluation.json", "scales.safetensors"]
)
def test_a_users_own_file_in_the_output_folder_is_not_replaced(name):
    Path("mine").mkdir()
    Path("mine", name).write_text('{"my": "results"}')
    with pytest.raises(SmoothError, match=f"{name} exists, and ray-smooth has no record"):
        run("mine", stage="all", overwrite=True)
    assert Path("mine", name).read_text() == '{"my": "results"}'


def test_a_users_own_report_outlasts_a_run_that_writes_none():
    (OUT / "report.html").write_text("<title>Mine</title>")
    assert redone(run(search="grid", overwrite=True))
    assert (OUT / "report.html").read_text() == "<title>Mine</title>"


def add_own_files():
    (OUT / "model/.git/refs/tags").mkdir(parents=True)
    own = {".git/HEAD": "ref: main", "NOTICE.md": "My notice", "evals/mmlu.json": "[0.5]"}
    for name, text in own.items():
        (OUT / "model" / name).parent.mkdir(exist_ok=True)
        (OUT / "model" / name).write_text(text)
    return own


def test_files_that_the_user_added_to_a_result_outlast_its_replacement():
    own = add_own_files()
    (OUT / "stats/notes.txt").write_text("Seen")
    assert redone(run()) == []
    edit_json(OUT / "model/generation_config.json", temperature=0.1)
    mine = (OUT / "model/generation_config.json").read_bytes()

    result = run(overwrite=True, **{"data.samples": 2})

    assert {name: (OUT / "model" / name).read_text() for name in own} == own
    assert (OUT / "model/.git/refs/tags").is_dir()
    assert (OUT / "stats/notes.txt").read_text() == "Seen"
    assert contents(OUT / "set-aside") == {Path("model-1/generation_config.json"): mine}
    assert "set-aside/model-1: generation_config.json" in str(result)
    assert redone(run(**{"data.samples": 2})) == []


def test_a_users_weights_outlast_a_record_that_lists_no_files(fresh):
    mine = OUT / "model/model_finetuned.safetensors"
    mine.write_text("mine")
    (OUT / "gate.json").write_text("")
    assert "Your own files stay" in str(run())
    assert mine.read_text() == "mine"


def test_a_kill_during_a_replacement_loses_none_of_the_users_files(fresh, monkeypatch):
    own, replace = add_own_files(), Path.replace
    (OUT / "model/tokenizer.json").unlink()

    def killed(path, target):
        if path.name == "NOTICE.md":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        with pytest.raises(KeyboardInterrupt):
            run()
    assert redone(run()) == []
    expected = fresh[0]["model"] | {Path(name): text.encode() for name, text in own.items()}
    assert contents(OUT / "model") == expected


@pytest.mark.parametrize("version", [1, 2])
def test_nan_bytes_in_the_sampled_rows_are_an_error_that_names_the_file(version):
    (rows,) = (OUT / "stats/rows").iterdir()
    data = rows.read_bytes()
    rows.write_bytes(data[: len(data) // 2].ljust(len(data), b"\xff"))
    if version == 1:  # which has no digests
        manifest = json.loads((OUT / "stats/manifest.json").read_text())
        kept = {key: value for key, value in manifest.items() if key not in ("files", "checksum")}
        (OUT / "stats/manifest.json").write_text(json.dumps(kept | {"format_version": 1}))
    with pytest.raises(SmoothError, match=f"{rows.name} is (missing or )?damaged"):
        stages.run(SOURCE, "other", SmoothQuantConfig(only_appliers=["vo", "qk"]), stats=OUT)


def test_damaged_statistics_are_collected_again_with_overwrite(fresh):
    flip(next((OUT / "stats/rows").iterdir()))
    (OUT / "scales.safetensors").unlink()
    with pytest.raises(SmoothError, match="calibrate again with overwrite=true"):
        run()
    result = run(overwrite=True)
    assert redone(result) == ["calibrate", "search"]
    assert outcome(result, OUT) == fresh


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("model.embed_tokens.weight", "Every activation .* is zero"),
        ("model.layers.1.mlp.up_proj.weight", r"1\.mlp\.down_proj\.input was zero for every"),
    ],
)
def test_activations_that_are_all_zero_are_an_error_that_names_the_cause(
    tensor, message, checkpoint
):
    source = edited(checkpoint(), Path("zero"), lambda tensors: tensors[tensor].zero_())
    with pytest.raises(SmoothError, match=message):
        stages.run(source, "other", quant="int8_static", export=True)
    assert not list(Path("other").rglob("config.json"))


def disturb(path, chance):
    """Remove, empty, damage or edit a file. Half the time it keeps its time."""
    data, before = path.read_bytes(), path.stat()
    way = chance.choice(["remove", "empty", "scramble", "scramble", "flip", "edit"])
    if way == "remove":
        path.unlink()
        return way
    if way == "flip":
        flip(path, chance.randrange(len(data)))
    elif way == "edit" and path.suffix == ".json":
        path.write_text(json.dumps(mutate(json.loads(data), chance), indent=1))
    else:
        path.write_bytes(b"" if way == "empty" else scramble(data, chance))
    if chance.random() < 0.5:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return way


OTHER_SETTINGS = {
    "seed": 1,
    "data.samples": 2,
    "data.length": 40,
    "calibrate.rows": 16,
    "calibrate.percentile": 90,
    "calibrate.down": False,
    "engine.dtype": "float16",
    "smooth.alpha": 0.4,
    "smooth.skip_appliers": ["vo"],
    "search": "grid",
    "search.power_of_two": True,
    "quant": "fp8_static",
    "quant.kv_cache": "fp8",
    "quant.ignore": ["*.down_proj"],
    "evaluate.length": 20,
    "evaluate.samples": 2,
}
FILES = 42  # in the finished folder


@pytest.mark.parametrize(
    "seed",
    [
        *range(FILES + len(OTHER_SETTINGS)),
        *(pytest.param(seed, marks=pytest.mark.matrix) for seed in range(58, 280)),
    ],
)
def test_after_any_one_change_a_run_gives_the_fresh_result_or_our_error(seed, fresh):
    chance, first_check = random.Random(seed), fresh[1]["whole_model"]
    files = sorted(path for path in Path().rglob("*.*") if path.is_file() and path.name != ".lock")
    assert len(files) == FILES
    target = [*files, *OTHER_SETTINGS][seed % (FILES + len(OTHER_SETTINGS))]
    settings = {"overwrite": chance.random() < 0.7}
    if isinstance(target, Path):
        print(target, disturb(target, chance), settings)
    else:
        settings[target] = OTHER_SETTINGS[target]
    mine = {path: path.read_bytes() for path in OUT.glob("*/NOTICE.md") if path == target}

    try:
        result = run(**settings)
    except SmoothError:
        # Damage to a checkpoint never stops a run, and after an error nothing of it is lost.
        assert not str(target).startswith(("out/model/", "out/quantized/"))
        assert all(contents(OUT / name) == fresh[0][name] for name in ("model", "quantized"))
        return

    if target == OUT / "scales.safetensors" and "search" not in redone(result):
        # Scales that still open are the user's to edit. A fresh run then starts from them.
        run("again", stage="search")
        shutil.copy(target, "again")
        fresh = outcome(run("again"), Path("again"))
    elif not str(target).startswith("out/"):
        fresh = outcome(run("again", **settings), Path("again"))
    if target == OUT / "quantized/README.md":  # an edited card stays, until it is deleted
        target.unlink()
        result = run(**settings)
    for path, text in mine.items():  # an edited notice stays
        assert path.read_bytes() == text
        shutil.copy(SOURCE / path.name, path)
    if str(target).startswith("evaluate."):  # the checkpoint stands, with the check that it passed
        assert result.summary["whole_model"] == first_check
        fresh[1]["whole_model"] = first_check
    assert outcome(result, OUT) == fresh
    if "calibration" in result.summary:
        assert len(load_stats(OUT)) >= 12
