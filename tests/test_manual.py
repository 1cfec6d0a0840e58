"""The manual's commands, links and error messages."""

import functools
import json
import re
import shlex

import pytest
import yaml

from ray_smooth.cli import main as cli
from ray_smooth.settings.schema import Settings, compose
from ray_smooth.settings.validation import keys_of
from tests import command
from tests.marks import slow_matrix
from tests.test_angelslim import their_stats
from tests.test_corpus import lines
from tests.test_unseen_text import words as words_of

PAGES = [command.ROOT / "README.md", command.ROOT / "CHANGELOG.md", command.ROOT / "jobs/README.md"]
PAGES += sorted((command.ROOT / "docs").glob("*.md"))
LAUNCHERS = r"(?:\S*ray-smooth|python -m ray_smooth|jobs/(submit|hy3)\w*\.sh) (.*)"


def commands(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S):
        for script, line in re.findall(LAUNCHERS, block.replace("\\\n", "")):
            yield ["+experiment=hy3"] * (script == "hy3") + shlex.split(line)


COMMANDS = [words for page in PAGES for words in commands(page)]
FOR_ONE_MACHINE = [
    w for w in COMMANDS if "model=/models/m" in w and not any("tensor_parallel" in x for x in w)
]


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_each_command_has_valid_settings(words, main, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ray-smooth", *words])
    points, _ = cli._composed()
    settings = [cli.schema.validate(tree) for _, tree in points]
    assert settings
    assert all(one.model or one.self_test for one in settings)


@pytest.mark.parametrize(
    "words",
    [*FOR_ONE_MACHINE[::2], *slow_matrix(*((words,) for words in FOR_ONE_MACHINE[1::2]))],
    ids=" ".join,
)
def test_each_command_for_one_machine_runs(words, main, checkpoint, in_process, tmp_path):
    model = checkpoint(num_hidden_layers=21 if "per_module" in str(words) else 1)
    chats = [{"prompt": words_of(3, n), "completion": words_of(3, -n)} for n in range(1, 160)]
    (tmp_path / "chats.jsonl").write_text(lines(chats))
    (tmp_path / "prompts.jsonl").write_text(lines([{"prompt": one["prompt"]} for one in chats]))
    if "smooth_" in str(words):
        stats = their_stats(model, tmp_path / "scratch")
        scales = {
            k: {"smooth_weight": v["ema"]} for k, v in stats.items() if v["ema"] and "down" in k
        }
        (tmp_path / "smooth_stats.json").write_text(json.dumps(stats))
        (tmp_path / "smooth_alpha_search.json").write_text(json.dumps({"results": scales}))

    words = [re.sub("/models/(m|old)", str(model), word) for word in words]
    if "chats.jsonl" not in str(words):  # the model would write 65,536 tokens
        words += ["data.samples=12", "data.length=128", "evaluate.length=64"]
    assert re.search(
        "^(Quality:|Comparison:|The run will need)", main(*words, "engine=transformers"), re.M
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.is_file(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_troubleshooting_quotes_messages_that_the_code_has():
    folders = (command.ROOT / name for name in ("ray_smooth", "patches"))
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # strings that go on in the next line
    quoted = re.findall(
        r"^\| `(.*?)` \|", (command.ROOT / "docs/troubleshooting.md").read_text(), re.M
    )
    assert len(quoted) > 10
    assert [message for message in quoted if message not in source] == []


def test_the_settings_page_gives_each_keys_default():
    tables = re.findall(
        r"\| key \| default \|.*?\n\n|\| key \| default \|.*",
        (command.ROOT / "docs/settings.md").read_text(),
        re.S,
    )
    documented = {}
    for row in re.findall(r"^\| (`.*?`) \| (`.*?`) \|", "".join(tables), re.M):
        keys, values = (re.findall("`(.*?)`", cell) for cell in row)
        documented |= zip(keys, map(yaml.safe_load, values), strict=True)
    tree = compose({}).model_dump(mode="json") | {"smooth": {"file": None}}
    assert documented == {
        key: functools.reduce(dict.get, key.split("."), tree) for key in documented
    }
    keys = {key for key in keys_of(Settings) if not key.startswith("smooth")}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert leaves - documented.keys() == {"engine.name", "search.mode"}  # their groups set these
