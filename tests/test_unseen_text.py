"""Shared prefixes, what the plan says of the text, and the held-out text of statistics."""

import itertools
import json
import random
import shutil

import pytest

from ray_smooth import SmoothError, smooth
from ray_smooth.corpus.repeats import CONTEXT, contexts
from tests import stages
from tests.chats import Reader, model_folder, sequences, turn
from tests.test_corpus import decoded, lines, texts


def words(count, seed):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefgh", k=5)) for _ in range(count))


def chats(count, system, answer=20):
    return [
        {
            "messages": [
                turn("system", system(n)),
                turn("user", f"Q{n}: {words(4, n)}"),
                turn("assistant", f"A{n}: {words(answer, -n - 1)}"),
            ]
        }
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return Reader(model_folder(tmp_path_factory.mktemp("model"), "glm"))


def test_a_context_is_the_tokens_that_end_at_a_place():
    ids = random.Random(0).choices(range(5), k=200)
    changed = [*ids[:100], 7, *ids[101:]]
    assert (contexts(ids) != contexts(changed)).nonzero()[0].tolist() == [
        *range(100, 100 + CONTEXT)
    ]
    assert (contexts(ids[9:])[CONTEXT - 1 :] == contexts(ids)[CONTEXT + 8 :]).all()


PROMPT = words(200, "prompt")
PREFIXES = {
    "one prompt": lambda n: PROMPT,
    "a date in it": lambda n: f"Today is day {n}. {PROMPT}",
    "three prompts": lambda n: words(200, f"prompt {n % 3}"),
    "past the text that is held at first": lambda n: PROMPT * 40,
}


@pytest.mark.parametrize("name", PREFIXES)
def test_a_shared_prefix_leaves_room_for_the_turns(name, reader):
    records = chats(36, PREFIXES[name])
    found = reader.texts(records, True, **{"data.length": 512, "data.samples": 32})
    seen = [reader.tokenizer.decode(ids) for ids in sequences(found.calibration)]
    held = [reader.tokenizer.decode(ids) for ids in sequences(found.held_out)]
    assert (len(seen), len(held), found.calibration.longest <= 512) == (32, 4, True)
    for record in records:
        _, asks, says = (message["content"] for message in record["messages"])
        turns = f"<|user|>{asks}<|assistant|><think></think>{says}"
        assert sum(text.endswith(turns) for text in seen + held) == 1
    assert all(text.startswith("<s>effort") for text in seen)
    assert "32 of 32 sequences start with up to" in found.notes[0]
    assert found.describe().cut == 1


def test_the_sequences_together_show_the_whole_prefix_and_the_advised_length_keeps_it(reader):
    records = chats(32, PREFIXES["one prompt"])
    found = reader.texts(records, **{"data.length": 512})
    seen = "".join(map(reader.tokenizer.decode, sequences(found.calibration)))
    assert sum(word in seen for word in PROMPT.split()) > 180  # a stretch may end inside a word
    length = int(found.notes[0].rpartition("=")[2].rstrip("."))
    roomy = reader.texts(records, **{"data.length": length})
    assert sequences(roomy.calibration) == [reader.ids(record) for record in records]
    assert roomy.describe().cut == 0
    assert roomy.describe().repeated == pytest.approx(31 / 32 * 1230 / 1410, abs=0.01)
    assert "of the calibration tokens repeat an earlier sequence" in roomy.notes[0]


@pytest.mark.parametrize(
    "records",
    [
        chats(8, lambda n: words(30, "short"), answer=200),
        chats(8, lambda n: words(200, f"own {n}")),
        [*chats(30, lambda n: "Hi.", answer=200), *chats(2, PREFIXES["one prompt"])],
        chats(1, PREFIXES["one prompt"]) * 8,
        chats(8, lambda n: f"{words(100, f'own {n}')} {PROMPT * 3}"),
        [f"{words(30, n)} {PROMPT * 3}" for n in range(8)],
        [words(2000, 0)[600 * n :][:3000] for n in range(8)],
    ],
    ids=["short", "none", "near copies", "copies", "a rubric", "a footer", "sliding windows"],
)
def test_other_long_chats_are_only_cut_at_their_end(records, reader):
    found = reader.texts(records, **{"data.length": 512})
    assert sequences(found.calibration) == [reader.ids(record)[:512] for record in records]


def test_token_ids_stay_as_they_are_and_the_repeats_get_a_warning(reader):
    records = [{"input_ids": reader.ids(record)} for record in chats(8, PREFIXES["one prompt"])]
    found = reader.texts(records, **{"data.length": 512})
    assert sequences(found.calibration) == [records[0]["input_ids"][:512]] * 8
    assert found.notes[0].startswith("88% of the calibration tokens repeat")


def test_the_plan_shows_a_sequence_and_the_shares_cut_and_repeated(checkpoint, tmp_path):
    data = ["\x1b[2Jfirst", "\x1b[2Jfirst", "x" * 40, "y" * 9]
    settings = {"stage": "plan", "engine": "transformers", "data.length": 20}
    result = smooth(checkpoint(), tmp_path, data=data, settings=settings)
    assert "one starts   '<s>\\x1b[2Jfirst'" in str(result)
    assert "25% of the sequences are only a part" in str(result)
    assert "24% of the tokens repeat" in str(result)  # a copy of 10 tokens and 2 BOS, among 50


def test_a_list_gives_the_result_of_its_file(checkpoint, tmp_path, in_process):
    data = [words(9, 0), {"text": words(9, 1)}, {"input_ids": [5, 6, 7]}]
    (path := tmp_path / "a.jsonl").write_text(lines(data))
    settings = {"stage": "search", "engine": "transformers"}
    for name, given in (("list", data), ("file", path)):
        smooth(checkpoint(), tmp_path / name, data=given, settings=settings)
    assert len({(tmp_path / n / "scales.safetensors").read_bytes() for n in ("list", "file")}) == 1
    for bad, message in (
        ({"text": "a"}, "not a dict"),
        ([path], "lists files"),
        ([], "the given records holds too little"),
        (["a", 7], r"data\[1\] holds 7"),
    ):
        with pytest.raises(SmoothError, match=message):
            smooth(checkpoint(), tmp_path / "bad", data=bad, settings=settings)


@pytest.fixture(params=["records", "plain text", "crowded chats"])
def data(request, tmp_path):
    if request.param == "plain text":
        (path := tmp_path / "a.txt").write_text(words(20_000, 0))
        return path
    prefix = PROMPT if request.param == "crowded chats" else ""
    (path := tmp_path / "a.jsonl").write_text(lines(prefix + words(30, n) for n in range(40)))
    return path


def own_words(corpus):
    """The runs of three words that are not the shared prompt's."""
    rows = [text.split()[1:-1] for text in decoded(corpus)]
    runs = {" ".join(row[n : n + 3]) for row in rows for n in range(len(row) - 2)}
    return {run for run in runs if not any(word in PROMPT for word in run.split())}


def test_every_run_from_the_statistics_is_scored_on_the_same_unseen_text(
    data, checkpoint, tmp_path
):
    model, judged = checkpoint(), {"evaluate.samples": 4, "evaluate.length": 128}
    job = stages.plan(model, **judged, **{"data.path": data})
    stages.run(model, tmp_path / "first", stage="calibrate", **judged, **{"data.path": data})
    moved = data.rename(data.with_stem("moved"))
    stats = shutil.move(tmp_path / "first/stats", tmp_path / "kept")

    again = stages.run(model, tmp_path / "again", stats=stats, write_model=False, **judged)
    assert again.summary["quality"]["digest"] == job.held_out.digest()
    assert again.summary["quality"]["text"] == f"the rest of {data}"
    more = {"evaluate.samples": 12, "evaluate.length": 128}
    assert (
        "came with 4 held-out sequences of up to 128"
        in stages.plan(model, stats=stats, **more).notes[-1]
    )
    held_out = stages.plan(model, stats=stats, **more, **{"evaluate.path": moved}).held_out
    assert held_out.sequences == 12
    assert len(own_words(held_out)) > 100
    assert not own_words(held_out) & own_words(job.corpus)


def test_statistics_keep_the_text_of_evaluate_path_and_name_it_when_damaged(checkpoint, tmp_path):
    (other := tmp_path / "other.jsonl").write_text(json.dumps(words(9, 0)))
    stages.run(checkpoint(), tmp_path / "out", stage="calibrate", **{"evaluate.path": other})
    settings = {"stats": tmp_path / "out", "evaluate.samples": 1}
    assert decoded(stages.plan(checkpoint(), **settings).held_out) == [f"<s>{words(9, 0)}"]
    (tmp_path / "out/stats/text.parquet").write_bytes(b"PAR1")
    with pytest.raises(SmoothError, match=r"text\.parquet is missing or damaged"):
        stages.plan(checkpoint(), **settings)


@pytest.mark.parametrize("length", [512, 100])
def test_a_large_text_that_is_both_paths_gives_other_windows(length, tmp_path):
    (path := tmp_path / "a.txt").write_text(" ".join(f"{n:06}" for n in range(300_000)))
    judged = {"evaluate.samples": 4, "evaluate.path": path, "evaluate.length": length}
    found = texts(path, 128, 512, settings=judged)
    used, held = (
        {word for text in decoded(corpus) for word in text.split()[1:-1]}
        for corpus in (found.calibration, found.held_out)
    )
    assert (found.held_out.tokens, used & held) == (4 * length, set())


@pytest.mark.parametrize("own_path", [False, True])
def test_a_phrase_that_calibration_has_too_costs_no_held_out_window(own_path, tmp_path):
    def text(seed):  # each window has its number's phrase in its middle
        parts = (
            (words(40, f"{seed} {n}"), words(8, n % 8), words(40, f"{n} {seed}")) for n in range(16)
        )
        return "".join(" ".join(part)[:511] for part in parts)

    (tmp_path / "a.txt").write_text(text("a"))
    (tmp_path / "b.txt").write_text(text("b"))
    other = {"evaluate.path": tmp_path / "b.txt"} if own_path else {}
    found = texts(tmp_path / "a.txt", 5, 512, settings={"evaluate.samples": 11, **other})
    assert (found.held_out.sequences, found.notes) == (11, [])


def test_a_large_text_holds_out_more_windows_than_it_calibrates_on(reader, tmp_path):
    (tmp_path / "a.txt").write_text(text := words(4000, 0))
    settings = {"data.path": tmp_path / "a.txt", "data.samples": 3, "data.length": 64}
    found = reader.texts(None, True, **settings, **{"evaluate.samples": 10})
    windows = [*sequences(found.calibration), *sequences(found.held_out)]
    starts = sorted(text.index(reader.tokenizer.decode(ids[1:])) for ids in windows)
    assert len(starts) == 13
    assert min(after - start for start, after in itertools.pairwise(starts)) >= 64
