"""With no data the model writes its own, and with `data.generate=true` it answers the user's."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.own_text import QUESTIONS
from ray_smooth import api, smooth
from ray_smooth.corpus import shipped
from ray_smooth.errors import SmoothError
from ray_smooth.pipeline import Shared
from ray_smooth.settings.schema import compose
from tests import command, stages, tiny
from tests.chats import TEMPLATES
from tests.marks import in_ci
from tests.test_corpus import lines

OWN = {"data.generate": "auto", "data.samples": 8, "data.length": 160, "evaluate.samples": 2}
OWN |= {"evaluate.length": 160, "evaluate.require_gain": False}
STREAM = {"engine.stream": True}
TOKENIZER = tiny.tokenizer()
ASKS = "<|turn|>assistant\n"


def with_template(source, folder, template="qwen3"):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    return folder


@pytest.fixture(scope="module")
def chatty(checkpoint, tmp_path_factory):
    return with_template(checkpoint(), tmp_path_factory.mktemp("chatty"))


def stored(folder, held_out=False):
    rows = pq.read_table(folder / "stats/text.parquet").to_pylist()
    return [row for row in rows if row["held_out"] == held_out]


def files(rows):
    return sorted(row["where"].split()[2].removesuffix(".jsonl,") for row in rows)


def prompts(job):
    return [TOKENIZER.decode(prompt.ids) for prompt in job.texts.prompts]


@torch.no_grad()
def assert_is_drawn_from(source, folder, **settings):
    """Each token is among the 60 likeliest after those before it, and the draws reach them all."""
    model, ranks = tiny.load(source), []
    written = json.loads((folder / "generated.json").read_text())["written"]
    for prompt in stages.plan(source, **settings).texts.prompts:
        answer = torch.tensor(written[prompt.key]).long()
        draws_pictures = getattr(model.config, "image_token_id", 999) < tiny.VOCABULARY
        assert draws_pictures or len(answer) == prompt.room or answer[-1] == TOKENIZER.eos_token_id
        assert TOKENIZER.eos_token_id not in answer[:-1]
        ids = torch.cat([torch.from_numpy(prompt.ids), answer])
        logits = model(ids[None]).logits[0, len(prompt.ids) - 1 : -1]
        ranks += (logits > logits.gather(1, answer[:, None]) + 1e-3).sum(1).tolist()
    assert min(ranks) == 0
    assert 30 < max(ranks) < 60


def test_the_text_is_drawn_from_the_model_and_mixed_with_passages(chatty, tmp_path):
    result = stages.run(chatty, tmp_path, **OWN)
    kinds = files(stored(tmp_path))
    assert (len(kinds), kinds.count("prompts"), kinds.count("openings")) == (8, 4, 2)
    assert files(stored(tmp_path, held_out=True)) == ["prompts"] * 2
    assert result.summary["quality"]["text"] == "the model's own text"
    assert result.summary["quality"]["assistant"]["tokens"] > 40
    assert_is_drawn_from(chatty, tmp_path, **OWN)


def test_a_base_model_only_continues(checkpoint):
    job = stages.plan(checkpoint(), **OWN)
    assert len(job.texts.prompts) == 6 + 2
    assert not [place for place in job.corpus.places + job.held_out.places if "prompts" in place]


def test_the_prompts_have_tools_and_reasoning_only_where_the_template_does(chatty, tmp_path):
    many = OWN | {"data.samples": 512, "data.length": 1024}
    found = prompts(stages.plan(chatty, **many))
    assert sum("run_python" in one for one in found) > 1
    assert 100 < sum(one.endswith(ASKS) for one in found) < 160
    assert 100 < sum(one.endswith("</think>\n") for one in found) < 160
    plain = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    found = prompts(stages.plan(with_template(chatty, tmp_path, plain), **many))
    assert sum("[user]" in one for one in found) == 256 + 2
    assert not [one for one in found if "[tool]" in one or "umbrella in Porto" in one]


@pytest.mark.parametrize("seed", range(3))
def test_no_held_out_prompt_calibrates(seed, chatty):
    job = stages.plan(chatty, **OWN | {"data.samples": 900, "evaluate.samples": 90, "seed": seed})
    assert not set(job.corpus.places) & set(job.held_out.places)
    assert len({prompt.key for prompt in job.texts.prompts}) == len(job.texts.prompts) > 800


def test_the_benchmarks_questions_are_not_shipped():
    every = "".join(path.read_text() for path in shipped.SHIPPED.parent.glob("*.jsonl"))
    assert [question for question in QUESTIONS if question in every] == []


def test_the_text_is_seeded_saved_and_resumed(chatty, tmp_path, monkeypatch):
    def run(name, workers=None, **more):
        stages.run(chatty, tmp_path / name, workers=workers, stage="calibrate", **OWN | more)
        return [row["source"] for row in stored(tmp_path / name)]

    expected = run("whole")
    assert run("other", seed=1) != expected
    monkeypatch.setattr("ray_smooth.run.writing._MOST_AT_ONCE", {"cpu": 3, "cuda": 3})
    with pytest.raises(KeyboardInterrupt):
        run("killed", stages.Killed("write batch 2"))
    assert run("killed", workers := stages.InProcess()) == expected
    assert [name for name in workers.ran if "write" in name] == ["write batch 0"]
    run("killed", workers := stages.InProcess())
    assert workers.ran == []
    assert run("killed", workers := stages.InProcess(), **{"evaluate.samples": 4}) == expected
    assert workers.ran == ["write batch 0"]


def test_a_sweep_and_a_rotations_twin_share_the_text(chatty, tmp_path):
    shared = Shared(stages.InProcess(), tmp_path / "calibration")
    for name, more in {"a": {}, "b": {"rotate": True, "evaluate.require_gain": "auto"}}.items():
        settings = stages.SMALL | stages.QUICK | OWN | {"quant": "fp8_dynamic"} | more
        try:
            api.run(compose(settings | {"model": chatty, "output_dir": tmp_path / name}), shared)
        except SmoothError as error:
            assert "with rotate=false" in str(error)  # noqa: PT017
    assert (tmp_path / "b/unrotated/evaluation.json").exists()
    assert [name for name in shared.workers.ran if "write" in name] == ["write batch 0"]


def test_a_result_of_the_shipped_corpus_names_the_setting_that_keeps_it(chatty, tmp_path):
    stages.run(chatty, tmp_path, **OWN | {"data.generate": False})
    before, workers = command.contents(tmp_path), stages.InProcess()
    with pytest.raises(SmoothError, match=r"To keep it, set data\.generate=false"):
        stages.run(chatty, tmp_path, workers=workers, **OWN)
    assert (command.contents(tmp_path), workers.ran) == (before, [])
    assert "generate" in stages.run(chatty, tmp_path, overwrite=True, **OWN).summary["stages"]


def test_a_model_that_no_device_holds_gets_passages_through_its_template(checkpoint, tmp_path):
    source, workers = with_template(checkpoint("qwen3_moe"), tmp_path / "m"), stages.InProcess()
    workers.memory, settings = 1000, OWN | {"data.length": 1024, "data.samples": 4}
    result = stages.run(source, tmp_path / "out", workers=workers, **settings)
    assert "cannot write its own text" in str(result)
    assert not [name for name in workers.ran if "write" in name]
    for held_out in (False, True):
        texts = [TOKENIZER.decode(row["source"]) for row in stored(tmp_path / "out", held_out)]
        assert [one[:13] for one in texts] == ["<|turn|>user\n"] * (2 if held_out else 4)
    stages.run(source, tmp_path / "out", workers=(again := stages.InProcess()), **settings)
    assert again.ran == []
    stages.run(
        source, tmp_path / "out", workers=again, overwrite=True, stage="calibrate", **settings
    )
    assert "write batch 0" in again.ran


def test_so_does_one_whose_device_is_taken(chatty, tmp_path, monkeypatch):
    monkeypatch.setattr("ray_smooth.engines.transformers_engine.has_room", lambda *_: False)
    assert "cannot write its own text" in str(
        stages.run(chatty, tmp_path, stage="calibrate", **OWN)
    )


def test_such_a_model_gets_more_text_the_more_experts_it_has(chatty):
    texts = stages.plan(chatty, **OWN | {"data.length": 1024, "data.samples": 400}).texts
    once, more = (texts.without_writing(n).calibration.tokens for n in (1, 150_000))
    assert 50_000 < once < 150_000 <= more


def test_the_model_answers_the_users_prompts_in_place_of_their_answers(chatty, tmp_path):
    records = [{"prompt": f"Question {n * 7919}?", "completion": "zzz"} for n in range(1, 10)]
    (tmp_path / "a.jsonl").write_text(lines([*records, {"prompt": "Another one?"}]))
    settings = OWN | {"data.path": tmp_path / "a.jsonl", "data.generate": True}
    settings["evaluate.length"] = 100
    stages.run(chatty, tmp_path / "out", **settings)
    used, held = (stored(tmp_path / "out", held_out) for held_out in (False, True))
    assert [max(len(row["source"]) for row in rows) for rows in (used, held)] == [160, 100]
    for text in (TOKENIZER.decode(row["source"]) for row in used + held):
        assert "zzz" not in text
        assert text.partition(f"?<|end|>\n{ASKS}")[2]
    assert not stages.plan(chatty, **settings | {"data.generate": "auto"}).texts.prompts

    with pytest.raises(SmoothError, match="needs the whole model in an engine"):
        stages.run(chatty, tmp_path / "streamed", **settings, **STREAM)
    held_out_alone = settings | STREAM | {"data.path": None, "evaluate.path": tmp_path / "a.jsonl"}
    for stage in ("plan", "all"):
        with pytest.raises(SmoothError, match="needs the whole model in an engine"):
            stages.run(chatty, tmp_path / "streamed", stage=stage, **held_out_alone)
    (tmp_path / "a.jsonl").write_text(lines([{"text": "No prompt."}]))
    with pytest.raises(SmoothError, match="holds none that leaves room for an answer"):
        stages.plan(chatty, **settings)


def test_a_model_that_predicts_no_tokens_from_a_prompt_gets_the_shipped_corpus(checkpoint):
    assert "sample.jsonl" in stages.plan(checkpoint("bart"), **OWN).corpus.origin
    with pytest.raises(SmoothError, match="needs a decoder"):
        stages.plan(checkpoint("bart"), **OWN | {"data.generate": True})


def test_the_plan_counts_the_writing(chatty):
    text = str(stages.run(chatty, None, stage="plan", **OWN))
    assert "the model writes on 6 sequences" in text
    assert "cores: generate " in text
    assert "generate " not in str(stages.run(chatty, None, stage="plan", **OWN, **STREAM))


@pytest.mark.matrix
@pytest.mark.parametrize(
    "name", [n for n in tiny.FAMILIES if "decoder_layers" not in str(tiny.FAMILIES[n])]
)
def test_every_family_writes(name, checkpoint, tmp_path):
    settings = OWN | {"data.length": 24, "evaluate.length": 24, "stage": "calibrate"}
    stages.run(checkpoint(name), tmp_path, **settings)
    assert_is_drawn_from(checkpoint(name), tmp_path, **settings)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("ranks", in_ci([1], [1, 2]))
def test_vllm_writes_too(ranks, chatty, tmp_path):
    settings = OWN | {"engine": "vllm", "engine.tensor_parallel_size": ranks, "stage": "calibrate"}
    settings["engine.vllm_args"] = {"max_num_batched_tokens": 1}  # no step holds all the prompts
    smooth(chatty, tmp_path, settings=settings)
    assert_is_drawn_from(chatty, tmp_path, **settings)
