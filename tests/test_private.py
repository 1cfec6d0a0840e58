"""What may leave the machine: no secret, no text of the user's, no path, and no file of others."""

import importlib
import json
import random
import re
import shutil
from pathlib import Path

import pytest
import transformers
from safetensors.torch import save_file

from ray_smooth import SmoothError
from ray_smooth.checkpoint.small_files import cleaned, is_licence, is_loaded
from ray_smooth.checkpoint.source import find_source
from ray_smooth.remote.destination import LEDGER
from ray_smooth.remote.store import Store
from tests import command, stages, tiny
from tests.command import contents
from tests.marks import in_ci
from tests.test_checkpoints import edit_json, files
from tests.test_corpus import lines

SECRET = "hf_S3cr3tS3cr3t"
QUICK = {"data.samples": 3, "data.length": 48, "calibrate.rows": 32, "search": "fixed"}
STRAYS = [
    *(".env", "train.jsonl", "train.py", "README.md", "recipe.yaml", "quantization_config.json"),
    *("training_args.bin", "trainer_state.json", "license_key.txt", "secrets.json", "log.txt"),
    *("wandb/run-1/config.json", "checkpoint-40/optimizer_0/__0_0.distcp", "1_old/config.json"),
    *("checkpoint-40/model.safetensors", "consolidated.safetensors", "original/params.json"),
]


def plant(folder, name, text=SECRET):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)


@pytest.fixture(scope="module")
def small(checkpoint):
    return checkpoint(hidden_size=32, intermediate_size=32, num_hidden_layers=1)


@pytest.fixture
def source(small, tmp_path):
    return shutil.copytree(small, tmp_path / "source")


class During(stages.InProcess):
    """Calls each of `events` before the task of its number."""

    def __init__(self, events):
        super().__init__()
        self.events, self.stage = events, 0

    def before(self, task):
        for event in self.events.pop(self.stage, ()):
            event()
        self.stage += 1


def test_a_result_holds_what_a_loader_reads_and_the_licence_and_the_rest_is_listed(
    source, tmp_path
):
    taken = ["LICENSE", "NOTICE.md", "USE_POLICY.md", "additional_chat_templates/tools.jinja"]
    for name in [*taken, "value_head.safetensors"]:
        plant(source, name, name)
    expected = contents(source)
    for name in STRAYS:
        plant(source, name)
    plant(tmp_path, "corpus/a.txt")
    links = {"data": tmp_path / "corpus", "here": ".", "again": ".", "wandb/latest": "gone"}
    for name, target in links.items():
        (source / name).symlink_to(target)

    result = stages.by_default(source, tmp_path / "out", **QUICK)

    assert files(result.model) == set(map(str, expected))
    assert files(result.quantized) == files(result.model) | {"README.md"}
    del expected[Path("model.safetensors")]
    assert expected.items() < contents(result.model).items()
    rest = {"".join(name.partition("/")[:2]) for name in STRAYS} | {"data/", "here/", "again/"}
    assert result.summary["left_out"] == sorted(rest)
    assert re.search(r"Left out: .*\.env, .*train\.jsonl", str(result))


def test_every_vocabulary_file_of_transformers_tokenizers_counts_as_loaded():
    root = Path(importlib.import_module("transformers.models").__file__).parent
    code = "".join(path.read_text() for path in root.glob("*/tokenization_*.py"))
    tables = "".join(re.findall(r"VOCAB_FILES_NAMES = \{([^}]*)", code))
    names = set(re.findall(r': "([^"]+)"', tables))
    assert len(names) > 20
    assert [name for name in names if not is_loaded(name)] == []


@pytest.mark.parametrize(
    "name",
    ["LICENSE-2.0.txt", "COPYING.LESSER", "NVIDIA-Open-Model-License.txt", "Notice", "license.md"],
)
def test_a_licence_is_told_from_data_about_licences(name):
    assert is_licence(name)
    others = ["customer_notices.txt", "license_plates.txt", "LICENSE.key", "LICENSES.csv"]
    assert not any(map(is_licence, others))


def test_a_config_loses_secrets_and_paths_at_any_depth_and_keeps_what_a_loader_reads(tmp_path):
    kept = {"id2label": {"0": "/people/person"}, "bos_token": "<s>", "_name_or_path": "org/model"}
    private = {"HF_TOKEN": SECRET, "aws_secret_access_key": SECRET, "train_files": ["/home/me/a"]}
    (path := tmp_path / "config.json").write_text(json.dumps(kept))
    assert cleaned(path) is None
    edit_json(path, **private, runs=[private | {"steps": 3}])
    assert json.loads(cleaned(path)) == kept | {"runs": [{"steps": 3}]}


def test_the_files_that_a_models_own_code_and_modules_need_are_taken(source):
    edit_json(source / "config.json", auto_map={"AutoModel": "org/m--modeling_own.Own"})
    edit_json(source / "tokenizer_config.json", auto_map={"AutoTokenizer": ["words.Words", None]})
    needed = {
        "modeling_own.py": "from .layers import Layer\nfrom . import kernels, masks\n",
        "layers.py": "from .modeling_own import Own",
        "words.py": 'VOCAB_FILES_NAMES = {"vocab_file": "own.words"}',
        "modules.json": json.dumps([{"path": ""}, {"path": "2_Dense"}, {"path": "../out"}]),
        **dict.fromkeys(("kernels.py", "masks.py", "own.words", "2_Dense/model.safetensors"), ""),
    }
    before = find_source(str(source)).small_files()
    for name, text in (needed | {"train.py": "", "2_Dense/notes.txt": ""}).items():
        plant(source, name, text)
    assert find_source(str(source)).small_files() == sorted({*before, *needed})


def test_nothing_uploaded_holds_a_credential_the_users_text_or_a_local_path(source, tmp_path):
    edit_json(source / "config.json", _name_or_path=f"{tmp_path}/base", teacher=f"{tmp_path}/big")
    edit_json(source / "tokenizer_config.json", token=SECRET, name_or_path=str(source))
    save_file(
        tiny.tensors(source), source / "model.safetensors", {"format": "pt", "by": str(source)}
    )
    records = [{"text": f"Patient {number} of Dr Quuxley"} for number in range(7)]
    (data := tmp_path / "logs.jsonl").write_text(lines([*records, {"text": ["Dr Quuxley"]}]))
    settings = QUICK | {"data.path": data, "data.on_error": "skip", "evaluate.samples": 2}
    settings |= {"upload_to": (tmp_path / "bucket").as_uri(), "evaluate.sensitivity": True}

    stages.by_default(source, tmp_path / "out", **settings)
    quiet = (tmp_path / "out/report.html").read_text()
    result = stages.by_default(source, tmp_path / "out", **settings, **{"evaluate.quote": True})

    assert ("Quuxley" in quiet, f"{data}, line " in quiet) == (False, True)
    assert "Quuxley" in (tmp_path / "out/report.html").read_text()
    uploaded = contents(tmp_path / "bucket")
    for word in (SECRET, "Quuxley", tmp_path.parent.name):
        assert [name for name, data in uploaded.items() if word.encode() in data] == []
    assert b"<td>logs.jsonl, line " in uploaded[Path("report.html")]
    public = json.loads(uploaded[Path("summary.json")])
    assert public["quality"]["smoothed"] == result.summary["quality"]["smoothed"]
    tiny.assert_same_logits(tiny.load(tmp_path / "bucket/model"), tiny.logits(tiny.load(source)))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "bucket/quantized")("a").input_ids


def test_a_secret_among_vllms_arguments_is_in_no_file(small, main, in_process, tmp_path):
    stages.by_default(small, "first", stage="calibrate", **QUICK)
    line = [f"model={small}", "output_dir=out", "stats=first", *command.SMALL, "engine=vllm"]
    both = ",".join(f"{{hf_token:{SECRET},max_num_seqs:{count}}}" for count in (7, 9))
    printed = main("-m", *line, f"engine.vllm_args={both}")

    written = contents(tmp_path / "out")
    summaries = [json.loads(data) for name, data in written.items() if name.name == "summary.json"]
    arguments = sorted((s["settings"]["engine"]["vllm_args"] for s in summaries), key=str)
    assert arguments == [{"hf_token": "<hidden>", "max_num_seqs": count} for count in (7, 9)]
    assert [name for name, data in written.items() if SECRET in f"{name}{data}"] == []
    assert SECRET not in printed


@pytest.mark.parametrize("place", ["out", "out/model", "out/inner", "source", ".", "link"])
def test_an_upload_over_the_output_or_the_source_is_refused_at_the_start(place, source, tmp_path):
    (tmp_path / "link").symlink_to("out")
    before, workers, url = contents(source), stages.InProcess(), f"file://{tmp_path / place}"
    with pytest.raises(SmoothError, match=r"overlaps (output_dir|model)="):
        stages.by_default(source, tmp_path / "out", workers=workers, upload_to=url, overwrite=True)
    assert (workers.ran, contents(source)) == ([], before)


def test_a_log_that_grows_in_the_models_folder_does_not_stop_the_upload(source, tmp_path):
    plant(source, "train.log", "step 1")
    workers = During({1: [lambda: plant(source, "train.log", "step 1, step 2")]})
    url = (tmp_path / "bucket").as_uri()
    result = stages.by_default(source, tmp_path / "out", workers=workers, upload_to=url, **QUICK)
    assert not workers.events
    assert contents(tmp_path / "bucket/quantized") == contents(result.quantized) != {}


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "model.safetensors"])
def test_a_model_that_changes_during_the_run_is_not_published(name, source, tmp_path):
    def change():
        (source / name).touch() if "model" in name else edit_json(source / name, edited=True)

    with pytest.raises(SmoothError, match="changed while the job ran"):
        stages.by_default(source, tmp_path / "out", workers=During({1: [change]}), **QUICK)
    assert not list((tmp_path / "out").rglob("config.json"))
    assert stages.by_default(source, tmp_path / "out", overwrite=True, **QUICK).quantized


def test_of_two_jobs_with_one_url_the_later_upload_is_refused(small, tmp_path):
    settings, theirs = QUICK | {"upload_to": (tmp_path / "bucket").as_uri()}, {}

    def other_job():
        stages.by_default(small, tmp_path / "other", seed=1, **settings)
        theirs.update(contents(tmp_path / "bucket"))

    with pytest.raises(SmoothError, match="which this output_dir did not put there"):
        stages.by_default(small, tmp_path / "out", workers=During({0: [other_job]}), **settings)
    assert contents(tmp_path / "bucket") == theirs

    shutil.rmtree(tmp_path / "out/quantized")
    result = stages.by_default(small, tmp_path / "out", overwrite=True, export=False, **settings)
    assert not contents(tmp_path / "bucket/quantized")
    assert contents(tmp_path / "bucket/model") == contents(result.model)
    with pytest.raises(SmoothError, match="which this output_dir did not put there"):
        stages.by_default(small, tmp_path / "other", seed=1, **settings)


IN_THE_WAY = [
    *("model/model.safetensors", "model/config.json", "quantized/added_tokens.json"),
    *("quantized/other.safetensors", "quantized/tokenizer.json", "summary.json", "report.html"),
    "quantized/README.md",
]
ASIDE = ["model/colleague/model.safetensors", "model/colleague/config.json", "model/notes.txt"]
ASIDE += ["quantized/evals/mmlu.json", "quantized/NOTES.md", "other/model.safetensors"]


@pytest.mark.parametrize("seed", in_ci(range(5), range(40)))
def test_nothing_that_is_planted_is_published_changed_or_deleted(
    seed, source, tmp_path, monkeypatch
):
    chance, bucket, planted = random.Random(seed), tmp_path / "bucket", {}
    settings = QUICK | {"upload_to": bucket.as_uri(), "overwrite": True}
    if seed % 2:  # an earlier upload is there, from this folder or from another
        stages.by_default(
            source, tmp_path / chance.choice(["out", "other"]), **settings | {"seed": 1}
        )
    plant(tmp_path, "private/data.txt")

    def plant_one():
        if chance.random() < 0.2:
            target = chance.choice([".", "..", "gone", tmp_path / "private", "../private/data.txt"])
            (source / f"link-{chance.random()}").symlink_to(target)
            return
        places = [(source, STRAYS), (tmp_path / "out/model", STRAYS[:3]), (bucket, ASIDE)]
        places += [(bucket, IN_THE_WAY)] * (seed % 4 == 3 or seed % 4 == 0)
        folder, names = chance.choice(places)
        if folder.parent.name != "out" or folder.exists():
            name = chance.choice(names)
            planted[folder / name] = f"{SECRET} {chance.random()}"
            plant(folder, name, planted[folder / name])

    for _ in range(chance.randrange(5)):
        plant_one()
    write, late = Store.write, chance.randrange(12)

    def writing(store, name, content):
        nonlocal late
        stored, late = write(store, name, content), late - 1
        if late == 0 and name in (LEDGER, "model/config.json"):  # no other write is under way
            plant_one()
        late = late or 1
        return stored

    monkeypatch.setattr(Store, "write", writing)
    workers = During({stage: [plant_one] for stage in chance.sample(range(6), 4)})
    try:
        result = stages.by_default(source, tmp_path / "out", workers=workers, **settings)
    except SmoothError as error:
        blocked = [path.relative_to(bucket) for path in planted if path.is_relative_to(bucket)]
        if re.search(r"already holds (\S+),", str(error))[1] not in set(map(str, blocked)) & set(
            IN_THE_WAY
        ):
            raise
    else:
        for folder in (result.model, result.quantized):
            ours = {n: data for n, data in contents(folder).items() if folder / n not in planted}
            assert len(ours) == len(list(source.glob("token*"))) + 3 + (folder == result.quantized)
            sent = {n: data for n, data in ours.items() if bucket / folder.name / n not in planted}
            assert sent.items() <= contents(bucket / folder.name).items()

    assert {path: path.read_text() for path in planted} == planted
    published = [bucket, tmp_path / "out/model", tmp_path / "out/quantized"]
    found = {f / n for f in published for n, data in contents(f).items() if SECRET.encode() in data}
    assert found <= planted.keys()
