"""The export's card, and its upload to a hub."""

import logging
import shlex
import shutil
import subprocess

import pytest
import torch
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt

from ray_smooth import SmoothError
from ray_smooth.cli import main as cli
from ray_smooth.report.commands import job_command
from ray_smooth.report.public import without_folders
from tests import command, stages, tiny
from tests.hub import TOKEN, Hub
from tests.test_corpus import lines
from tests.test_unseen_text import words

JUDGED = {"evaluate.samples": 2, "evaluate.length": 64, "export": True, "write_model": False}
JUDGED["evaluate.require_gain"] = False
TO_HUB = JUDGED | {"upload_to": "hf://org/small"}
REVISION = "ab12" * 10
HOSTILE = "a`` <img src=x> [b](http:c) |\n---\n# d ```\n'$(e)"


def card_of(result):
    return ModelCard.load(result.quantized / "README.md")


@pytest.mark.parametrize("legacy", [False, True])
def test_the_card_has_the_sources_licence_and_revision_and_the_figures(
    legacy, checkpoint, tmp_path
):
    source = shutil.copytree(checkpoint(), tmp_path / f"models--org--big/snapshots/{REVISION}")
    if legacy:
        torch.save(tiny.tensors(source), source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    front = "license: other\nlicense_name: own\nlicense_link: LICENSE\nmodel-index: 7"
    (source / "README.md").write_text(
        f"--- \r\n{front}\r\n--- \r\nThe original's boasts.", "utf-8-sig"
    )
    result = stages.run(source, tmp_path / "out", **JUDGED)
    card = card_of(result)
    assert card.data.to_dict() == {
        **{"license": "other", "license_name": "own", "license_link": "LICENSE"},
        **{"base_model": "org/big", "base_model_revision": REVISION},
        **{"base_model_relation": "quantized", "tags": ["ray-smooth", "compressed-tensors"]},
    }
    assert f"| This export | {result.summary['quality']['smoothed']['kl']:.3g} (" in card.text
    for part in (result.summary["verdict"], "int8 activations per token", "vllm serve quantized\n"):
        assert part in card.text
    assert "model=org/big " in card.text
    assert "boasts" not in card.text
    assert str(tmp_path) not in card.content


def test_the_card_has_no_bucket_and_tells_folders_of_one_name_apart(checkpoint, tmp_path):
    others = [str(shutil.copytree(checkpoint(), tmp_path / name / "old")) for name in "ab"]
    result = stages.run(checkpoint(), tmp_path / "out", **JUDGED, **{"evaluate.compare": others})
    assert all(f"| Another export, `old-{number}` |" in card_of(result).text for number in (1, 2))
    settings = result.summary["settings"]
    settings["data"]["path"] = "s3://private/customer/chats.jsonl"
    assert " data.path=chats.jsonl " in job_command(without_folders(settings))


def test_a_hostile_name_stays_text(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(), tmp_path / HOSTILE)
    (data := tmp_path / f"{HOSTILE}.txt").write_text(words(1000, 0))
    settings = JUDGED | {"data.path": data, "evaluate.compare": [str(source)]}
    card = card_of(stages.run(source, tmp_path / "out", **settings))
    assert list(card.data.to_dict()) == ["tags"]
    tokens = MarkdownIt("commonmark").enable("table").parse(card.text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {one.type for one in inline} == {"text", "code_inline"}
    assert [one.content for one in inline if "<img" in one.content] == [
        ascii(name) for name in (HOSTILE, data.name, HOSTILE)
    ]
    assert sum(token.type == "heading_open" for token in tokens) == 5
    assert sum(token.type == "td_open" for token in tokens) == 4 * 4
    made = [token.content for token in tokens if token.type == "fence"][-1]
    assert f"model={HOSTILE}" in shlex.split(made)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant": "nvfp4", "search": "grid", "search.steps": 3, "smooth.exclude": ["*.[o]_proj"]},
        {
            "quant": "w4a16",
            "quant.group_size": 32,
            "quant.per_module": {"*.mlp": "w8a16", "*.o_proj": None},
        },
        {"quant.activations.granularity": "tensor", "smooth.per_module": {"*.0.*": {"alpha": 0.6}}},
    ],
)
def test_the_cards_command_has_the_runs_settings(settings, checkpoint, tmp_path, monkeypatch):
    result = stages.run(checkpoint(), tmp_path, **JUDGED | settings)
    made = card_of(result).text.split("```sh\n")[-1].split("\n```")[0]
    monkeypatch.setattr("sys.argv", shlex.split(made))
    ((_, tree),), _ = cli._composed()
    found, ours = cli.schema.validate(tree).model_dump(mode="json"), result.summary["settings"]
    assert {key for key in ours if found[key] != ours[key]} == {"model", "output_dir", "engine"}


def test_the_card_follows_the_export_unless_the_user_has_edited_it(checkpoint, tmp_path):
    card = stages.run(checkpoint(), tmp_path, **JUDGED).quantized / "README.md"
    result = stages.run(checkpoint(), tmp_path, **JUDGED, quant="fp8_dynamic", overwrite=True)
    assert "fp8 activations" in card.read_text()
    assert "README" not in str(result)
    card.write_text(edited := card.read_text() + "Mine.")
    assert "is yours" in str(stages.run(checkpoint(), tmp_path, **JUDGED, overwrite=True))
    assert card.read_text() == edited


@pytest.fixture
def hub(monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with Hub().running() as running:
        # The client reads HF_ENDPOINT once, into both of these.
        files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, running.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", running.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield running


def exported(result):
    return {str(path): data for path, data in command.contents(result.quantized).items()}


def uploaded(hub):
    return {name: data for name, data in hub.repos["org/small"].items() if name[0] != "."}


@pytest.mark.slow
def test_an_upload_survives_a_kill_and_holds_nothing_private(hub, checkpoint, tmp_path):
    source = tiny.save(tiny.build("llama"), tmp_path / "source", max_shard_size="100KB")
    (source / ".env").write_text(f"HF_TOKEN={TOKEN}")
    (tmp_path / "chats.jsonl").write_text(
        lines([{"text": f"secret {words(20, n)}"} for n in range(16)])
    )
    settings = JUDGED | {"data.path": tmp_path / "chats.jsonl", "evaluate.quote": True}
    stages.run(source, tmp_path / "out", **settings)
    settings |= TO_HUB
    every = (
        stages.SMALL | stages.QUICK | settings | {"model": source, "output_dir": tmp_path / "out"}
    )
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
    with command.guarded(**variables) as environment:
        line = [*command.COMMAND, *(f"{key}={value}" for key, value in every.items())]
        job = subprocess.Popen(line, env=environment, cwd=command.ROOT, stderr=subprocess.DEVNULL)
        hub.on_upload = job.kill
        assert job.wait(300) == -9
    hub.on_upload = lambda: None
    assert uploaded(hub) == {}
    assert 0 < len(hub.uploads) < len(list(source.glob("*.safetensors")))

    result = stages.run(source, tmp_path / "out", **settings)
    assert uploaded(hub) == exported(result)
    assert len(hub.uploads) == len(set(hub.uploads))
    assert hub.private == {"org/small": True}
    assert b"vllm serve org/small" in uploaded(hub)["README.md"]
    for private in (TOKEN, "secret", str(tmp_path)):
        assert [
            name for name, data in hub.repos["org/small"].items() if private.encode() in data
        ] == []
    assert not [
        path for path, data in command.contents(tmp_path / "out").items() if TOKEN.encode() in data
    ]


def test_an_upload_replaces_only_what_one_of_ours_has_recorded(hub, checkpoint, tmp_path):
    sharded = tiny.save(tiny.build("llama"), tmp_path / "source", max_shard_size="500KB")
    stages.run(sharded, tmp_path / "a", **TO_HUB)
    hub.repos["org/small"]["notes.txt"] = b"A colleague's."
    workers, before = stages.InProcess(), uploaded(hub)
    with pytest.raises(SmoothError, match="which this output_dir did not put there"):
        stages.run(checkpoint(), tmp_path / "b", workers=workers, **TO_HUB)
    assert (workers.ran, uploaded(hub)) == ([], before)

    result = stages.run(checkpoint(), tmp_path / "b", overwrite=True, **TO_HUB)
    assert uploaded(hub) == exported(result) | {"notes.txt": b"A colleague's."}
    (result.quantized / "README.md").write_text("Mine.")
    stages.run(checkpoint(), tmp_path / "b", **TO_HUB)
    assert uploaded(hub)["README.md"] == b"Mine."
    for name in ("README.md", "adapter_model.safetensors"):
        before = dict(hub.repos["org/small"])
        hub.repos["org/small"][name] = b"Edited on the hub."
        with pytest.raises(SmoothError, match=f"holds {name}.*No setting replaces it"):
            stages.run(checkpoint(), tmp_path / "b", overwrite=True, **TO_HUB)
        hub.repos["org/small"] = before


def test_a_file_that_arrives_during_the_upload_is_not_replaced(hub, checkpoint, tmp_path):
    hub.on_upload = lambda: hub.repos["org/small"].update({"config.json": b"Theirs."})
    with pytest.raises(SmoothError, match=r"already holds config\.json"):
        stages.run(checkpoint(), tmp_path, **TO_HUB)
    assert uploaded(hub) == {"config.json": b"Theirs."}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"upload_to": "hf://small"}, "names no repository"),
        ({"upload_to": "hf://org/small/run"}, "cannot take a sweep's"),
        ({"export": False}, "cannot go with export=false"),
        ({}, "Cannot upload to hf://org/small: .*\n.*hf auth login"),
    ],
)
def test_what_cannot_be_uploaded_is_refused_before_any_work(
    settings, message, hub, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_wrongOne")
    with pytest.raises(SmoothError, match=message) as error:
        stages.run(
            checkpoint(), tmp_path, workers=(workers := stages.InProcess()), **TO_HUB | settings
        )
    assert (workers.ran, "wrongOne" in str(error.value)) == ([], False)
