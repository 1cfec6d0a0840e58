import json
from types import SimpleNamespace

import pytest

from ray_smooth import SmoothError
from ray_smooth.config import Data
from ray_smooth.corpus.load import load_corpus
from tests import tiny

TOKENIZER = tiny.tokenizer()
TEXTS = ["A short one.", "Zwölf Boxkämpfer\njagen", "三"]


def load(path, samples=100, length=64, seed=0, **config):
    defaults = {"is_encoder_decoder": False, "vocab_size": 264, "decoder_start_token_id": 258}
    data = Data(path=path, samples=samples, length=length)
    return load_corpus(data, seed, TOKENIZER, SimpleNamespace(**defaults | config))


def decoded(corpus, stream="source"):
    return [TOKENIZER.decode(ids) for chunk in corpus.chunks for ids in chunk.streams[stream]]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "encoding", "newline", "key"),
    [
        ("a.jsonl", "utf-8", "\n", "text"),
        ("a.jsonl", "utf-8-sig", "\r\n", "text"),
        ("a.json", "utf-16", "\r\n", "Text"),
        ("a.txt", "utf-8", "\n", "text"),
    ],
)
def test_json_lines_give_each_text_once_with_no_padding(name, encoding, newline, key, tmp_path):
    path = tmp_path / name
    path.write_text(
        lines({key: text, "id": 1} for text in TEXTS) + "\n\n", encoding, newline=newline
    )
    corpus = load(path)
    assert decoded(corpus) == [f"<s>{text}" for text in TEXTS]
    assert corpus.tokens == sum(1 + len(text.encode()) for text in TEXTS)


def test_records_are_sampled_by_seed_from_the_whole_file(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(lines({"text": str(number)} for number in range(1000)))
    first, again, other = (
        [int(text[3:]) for text in decoded(load(path, 50, seed=seed))] for seed in (0, 0, 1)
    )
    assert first == again != other
    assert len(set(first)) == 50
    assert {number // 250 for number in first} == {0, 1, 2, 3}


@pytest.mark.parametrize("words", [400, 40000])
def test_plain_text_is_cut_into_windows_spread_over_the_file(words, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text(" ".join(f"{number:05}" for number in range(words)))
    corpus = load(path, samples=4)

    assert [length for chunk in corpus.chunks for length in chunk.lengths["source"]] == [64] * 4
    places = [int(text.split()[2]) / words for text in decoded(corpus)]
    assert places == pytest.approx([0, 0.25, 0.5, 0.75], abs=0.04)


def test_a_text_shorter_than_the_request_is_used_whole(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 100)
    assert decoded(load(tmp_path / "a.txt")) == ["<s>" + "x" * 63, "<s>" + "x" * 37]


def test_a_text_with_its_own_bos_gets_no_second_and_is_cut_to_the_model(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([{"text": "<s>abcdefgh"}, {"text": " "}]))
    corpus = load(tmp_path / "a.jsonl", max_position_embeddings=5)
    assert decoded(corpus) == ["<s>abcd"]
    assert "at most 5 tokens" in corpus.notes[0]
    assert "Left out 1 empty" in corpus.notes[1]


def test_longrope_keeps_its_short_factors_at_the_length_where_they_end():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64}
    assert [load(None, length=n, rope_parameters=rope).longest for n in (64, 65)] == [63, 65]


def test_an_encoder_decoder_reads_source_and_shifted_target(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        lines([{"source": "cat", "target": "chat."}, {"text": "dog."}])
    )
    corpus = load(tmp_path / "a.jsonl", is_encoder_decoder=True)
    assert decoded(corpus) == ["<s>cat", "<s>dog."]
    assert decoded(corpus, "target") == ["</s><s>chat", "</s><s>dog"]
    assert 'no "target"' in corpus.notes[0]


def test_the_shipped_corpus_is_announced_and_chunked_by_whole_sequences():
    corpus = load(None, length=512)
    assert "shipped corpus" in corpus.notes[0]
    assert [chunk.number for chunk in corpus.chunks] == list(range(len(corpus.chunks)))
    assert len(corpus.chunks) > len(corpus.row_chunks) == 8
    assert all(chunk.tokens <= 1024 for chunk in corpus.chunks)
    assert all(text.startswith("<s>") for text in decoded(corpus))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"line 1 has the keys \['body'\]"),
        ("a.jsonl", b'{"text": null}', "must be a string, not null"),
        ("a.jsonl", b'{"text": "a", "TEXT": "b"}', "in two ways"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.json", b'[{"text": "a"}]', "holds a list"),
        ("a.jsonl", b'{"source": "a", "target": "b"}', 'needs "text"'),
        ("a.jsonl", b"", "too little text"),
        ("a.txt", b" \n\n", "too little text"),
        ("a.txt", "café".encode("latin-1") + b" au lait", "not valid utf-8"),
        ("a.txt", b"PAR1\0\0", "is not text"),
        ("a.csv", b"text\nhello", "use plain text"),
    ],
)
def test_bad_data_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SmoothError, match=message):
        load(tmp_path / name)


def test_a_tokenizer_of_another_model_is_refused():
    with pytest.raises(SmoothError, match="the model has 100 tokens"):
        load(None, vocab_size=100)
