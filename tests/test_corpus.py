"""Users' data in every form, as token ids."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from types import SimpleNamespace

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_smooth import SmoothError
from ray_smooth.corpus import json_values, tables
from ray_smooth.corpus.load import Texts
from ray_smooth.settings.schema import compose
from tests import tiny
from tests.stages import with_notes

TOKENIZER, PLAIN = tiny.tokenizer(), tiny.tokenizer()
TOKENIZER.chat_template = (
    "<s>{% for tool in tools or [] %}[{{ tool.name }}]{% endfor %}"
    "{% for m in messages %}{{ raise_exception('no judges') if m.role == 'judge' else '' }}"
    "{{ m.role }}: {{ m.content }}|{% endfor %}"
)
TURNS = [('Why, "pray"; tell?', "Zwölf Boxkämpfer\njagen"), ("三\tfour", "A short one.")]
TEXTS = [f"[clock]system: Be brief.|user: {ask}|assistant: {say}|" for ask, say in TURNS]
EXPECTED = [f"<s>{text}" for text in TEXTS]
EXTRA = {"system": "Be brief.", "tools": [{"name": "clock"}]}


def chat(ask, say, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, (ask, say), strict=True)]


SHAPES = {
    "text": [{"text": text, "id": 1} for text in TEXTS],
    "applied_message": [
        {"applied_message": f"<s>{text}", "messages": chat("a", "b")} for text in TEXTS
    ],
    "input_ids": [{"input_ids": TOKENIZER(text).input_ids} for text in TEXTS],
    "padded ids": [
        {"input_ids": [*ids, 256], "attention_mask": [1] * len(ids) + [0]}
        for ids in TOKENIZER(TEXTS).input_ids
    ],
    "messages": [{"messages": chat(*turn), "prompt": turn[0], **EXTRA} for turn in TURNS],
    "parts": [
        {"messages": chat(*([{"type": "text", "text": x}] for x in turn)), **EXTRA}
        for turn in TURNS
    ],
    "conversations": [
        {"conversations": chat(*turn, ("from", "value"), ("human", "gpt")), **EXTRA}
        for turn in TURNS
    ],
    "input": [{"input": ask, "output": say, **EXTRA} for ask, say in TURNS],
    "instruction": [
        {"instruction": ask, "input": "", "output": say, **EXTRA} for ask, say in TURNS
    ],
    "prompt and output": [
        {"prompt": ask, "response": None, "output": say, **EXTRA} for ask, say in TURNS
    ],
    "halves": [
        {"input": chat(*turn)[:1], "completion": chat(*turn)[1:], **EXTRA} for turn in TURNS
    ],
    "prompt": [{"prompt": ask, "completion": say, **EXTRA} for ask, say in TURNS],
}


def texts(path, samples=100, length=200, seed=0, tokenizer=TOKENIZER, settings=None, **config):
    defaults = {"is_encoder_decoder": False, "vocab_size": 264, "decoder_start_token_id": 258}
    given = {"data.path": path, "data.samples": samples, "data.length": length, "seed": seed}
    chosen, model = compose(given | (settings or {})), SimpleNamespace(**defaults | config)
    evaluates = "evaluate.samples" in (settings or {})
    return with_notes(Texts, chosen, lambda: tokenizer, model, True, evaluates)


def load(*args, **options):
    return texts(*args, **options).calibration


def decoded(corpus, stream="source"):
    return [TOKENIZER.decode(ids) for chunk in corpus.chunks for ids in chunk.streams[stream]]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(records, separator=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    for record in records:
        writer.writerow(
            {k: v if isinstance(v, str | None) else json.dumps(v) for k, v in record.items()}
        )
    return text.getvalue()


def parquet(records):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), sink)
    return sink.getvalue()


FORMATS = {
    "a.jsonl": lambda records: "\n" + lines(records).replace("\n", "\n\n"),
    "a.txt": lines,
    "a.dat": lambda records: json.dumps(records, indent=1),
    "a.json": lambda records: json.dumps(records, indent=2),
    "wrapped.json": lambda records: json.dumps({"source": "wiki", "data": records}),
    "a.csv": lambda records: table(records) + "\n" + "," * (len(records[0]) - 1),
    "a.tsv": lambda records: table(records, "\t"),
    "semicolons.CSV": lambda records: "\n" + table(records, ";"),
    "excel.csv": lambda records: "sep=|\n" + table(records, "|"),
    "a.parquet": parquet,
}
SPELLINGS = [("utf-8", "\n", str), ("utf-8-sig", "\r\n", str.upper), ("utf-16", "\r", str.title)]
COMPRESSIONS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_one_corpus_in_every_format_and_spelling_gives_the_same_tokens(shape, name, tmp_path):
    for encoding, newline, case in SPELLINGS:
        content = FORMATS[name]([{case(k): v for k, v in one.items()} for one in SHAPES[shape]])
        if isinstance(content, str):
            content = content.replace("\n", newline).encode(encoding)
        for suffix, compress in COMPRESSIONS.items():
            path = tmp_path / (name + suffix)
            path.write_bytes(compress(content))
            found = texts(path)
            assert (decoded(found.calibration), found.notes) == (EXPECTED, []), (encoding, suffix)
    assert found.calibration.tokens == sum(1 + len(text.encode()) for text in TEXTS)


def test_a_folder_a_glob_and_a_dataset_give_the_same_tokens(tmp_path):
    folder = tmp_path / "data [new]"
    (folder / "more").mkdir(parents=True)
    (folder / "a.jsonl").write_text(lines(SHAPES["messages"][:1]))
    (folder / "more/b.csv").write_text(table(SHAPES["prompt"][1:]))
    (folder / "README.md").write_text("About this data")
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub/test.jsonl").write_text(lines(SHAPES["conversations"]))
    datasets.Dataset.from_list(SHAPES["messages"]).save_to_disk(tmp_path / "saved")

    for path in (folder, tmp_path / "data*/**/?.*", f"hf:{tmp_path / 'hub'}", tmp_path / "saved"):
        assert decoded(load(path, settings={"data.split": "test"})) == EXPECTED, path
    assert "README.md" in texts(folder).notes[0]
    with pytest.raises(SmoothError, match=r"Hugging Face dataset.*data\.split"):
        load(f"hf:{tmp_path / 'hub'}")
    (folder / "notes.txt").write_text("Some words")
    with pytest.raises(SmoothError, match="mixes plain text"):
        load(folder)


def test_a_streamed_dataset_says_where_it_stops(tmp_path, monkeypatch):
    (tmp_path / "train.jsonl").write_text(lines(SHAPES["text"]))
    monkeypatch.setattr(tables, "DATASET_RECORDS", 1)
    found = texts(f"hf:{tmp_path}")
    assert decoded(found.calibration) == EXPECTED[:1]
    assert "Only 1 records" in found.notes[0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_setting_names_the_column(name, tmp_path):
    (tmp_path / name).write_text(FORMATS[name]([{"text": "no", "The Body": t} for t in TEXTS]))
    assert decoded(load(tmp_path / name, settings={"data.column": "the body"})) == EXPECTED


def test_a_bare_list_of_messages_and_alpacas_history_are_whole_chats(tmp_path):
    records = [
        chat("a", "b") + chat("c", "d"),
        {"history": [["a", "b"]], "instruction": "c", "output": "d"},
    ]
    (tmp_path / "a.jsonl").write_text(lines(records))
    assert (
        decoded(load(tmp_path / "a.jsonl")) == ["<s>user: a|assistant: b|user: c|assistant: d|"] * 2
    )


def test_calibrations_own_file_gives_other_records_to_evaluate_on(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(lines({"text": f"{number} " * 99} for number in range(12)))
    found = texts(path, 8, 20, settings={"evaluate.samples": 4, "evaluate.path": path})
    used, held = (
        {text.split()[1] for text in decoded(c)} for c in (found.calibration, found.held_out)
    )
    assert len(used | held) == 12


def test_without_a_chat_template_prompts_are_joined_and_chats_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        lines([{"instruction": "Add.", "input": "1 2", "output": "3"}])
    )
    found = texts(tmp_path / "a.jsonl", tokenizer=PLAIN)
    assert decoded(found.calibration) == ["<s>Add.\n\n1 2\n3"]
    assert "no chat template" in found.notes[0]
    (tmp_path / "a.jsonl").write_text(lines(SHAPES["messages"]))
    with pytest.raises(
        SmoothError, match="line 1 holds a chat, and the model has no chat template"
    ):
        load(tmp_path / "a.jsonl", tokenizer=PLAIN)


def test_records_are_sampled_by_seed_from_the_whole_file_and_others_are_held_out(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(lines({"text": str(number)} for number in range(1000)))
    both = texts(path, 50, settings={"evaluate.samples": 9})
    first, again, other, held = (
        [int(text[3:]) for text in decoded(corpus)]
        for corpus in (load(path, 50), both.calibration, load(path, 50, seed=1), both.held_out)
    )
    assert first == again != other
    assert len({*first, *held}) == 59
    assert {number // 250 for number in first} == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "plain.txt"])
def test_a_long_file_is_streamed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "_BLOCK", 4099)  # so that records are cut in many places
    records = [{"text": f"{number:04} " * 400} for number in range(4000)]
    write = FORMATS.get(name, lambda some: "\n".join(record["text"] for record in some))
    (tmp_path / name).write_text(write(records))
    tracemalloc.start()
    found = decoded(load(tmp_path / name, 8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert int(found[-1].split()[2]) > 2000
    assert peak < (tmp_path / name).stat().st_size / 2


@pytest.mark.parametrize("words", [400, 40000])
def test_plain_text_is_cut_into_windows_spread_over_the_file(words, tmp_path):
    path, text = tmp_path / "a.txt", " ".join(f"{number:05}" for number in range(words))
    path.write_text(text)
    found = texts(path, 4, 64, settings={"evaluate.samples": 2})
    corpus = found.calibration

    assert [length for chunk in corpus.chunks for length in chunk.lengths["source"]] == [64] * 4
    places = [int(text.split()[2]) / words for text in decoded(corpus)]
    assert places == pytest.approx([0, 0.25, 0.5, 0.75], abs=0.04)
    used, held = (
        {w for t in decoded(c) for w in t.split()[1:-1]} for c in (corpus, found.held_out)
    )
    assert len(held) > 12
    assert not used & held
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(f"\r\n\r\n{text}\r\n\r\n".encode("utf-16")))
    assert decoded(load(tmp_path / "b.txt.gz", 4, 64)) == decoded(corpus)


def test_a_text_shorter_than_the_request_is_used_whole_and_a_shipped_one_is_held_out(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 100)
    found = texts(tmp_path / "a.txt", length=64, settings={"evaluate.samples": 2})
    assert decoded(found.calibration) == ["<s>" + "x" * 63, "<s>" + "x" * 37]
    assert found.held_out.origin == "the shipped held-out text"
    assert "Set evaluate.path" in found.notes[0]
    with pytest.raises(SmoothError, match="no text that calibration does not use"):
        texts(tmp_path / "a.txt", settings={"evaluate.samples": 2, "evaluate.path": tmp_path})


def test_a_text_with_its_own_bos_gets_no_second_and_is_cut_to_the_model(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        lines([{"text": "<s><s>abcdefgh"}, {"text": " "}, {"text": None}])
    )
    found = texts(tmp_path / "a.jsonl", max_position_embeddings=5)
    assert decoded(found.calibration) == ["<s>abcd"]
    assert "at most 5 tokens" in found.notes[0]
    assert found.notes[1] == f"Left out 2 empty records, the first at {tmp_path}/a.jsonl, line 2."


def test_longrope_keeps_its_short_factors_at_the_length_where_they_end():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64}
    assert [load(None, length=n, rope_parameters=rope).longest for n in (64, 65)] == [63, 65]


def test_an_encoder_decoder_reads_source_and_shifted_target(tmp_path):
    records = [
        {"source": "cat", "target": "chat."},
        {"text": "dog."},
        {"input": "a", "output": "b."},
    ]
    (tmp_path / "a.jsonl").write_text(lines(records))
    found = texts(tmp_path / "a.jsonl", is_encoder_decoder=True)
    assert decoded(found.calibration) == ["<s>cat", "<s>dog.", "<s>a"]
    assert decoded(found.calibration, "target") == ["</s><s>chat", "</s><s>dog", "</s><s>b"]
    assert 'no "target"' in found.notes[0]


def test_the_shipped_corpus_is_announced_and_chunked_by_whole_sequences():
    found = texts(None, length=512)
    corpus = found.calibration
    assert "shipped corpus" in found.notes[0]
    assert [chunk.number for chunk in corpus.chunks] == list(range(len(corpus.chunks)))
    assert len(corpus.chunks) > len(corpus.row_chunks) == 8
    assert all(chunk.tokens <= 1024 for chunk in corpus.chunks)
    assert all(text.startswith("<s>") for text in decoded(corpus))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3 is not JSON"),
        ("a.json", b'[{"text": "a"},\n{"text":\n b}]', r"line 2 is not JSON \(.*on line 3"),
        ("a.json", b'[{"text": "a"},\n', "ends before its list does"),
        ("a.jsonl", b'{"body": "a"}', r"line 1 has the keys \['body'\].*data.column"),
        ("a.jsonl", b'{"text": 7}', "must be a string, not 7"),
        ("a.jsonl", b'{"text": "a", "TEXT": "b"}', "in two ways"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', 'the key "text" twice'),
        ("a.jsonl", b'{"text": "a", "input_ids": [1]}', 'both "text" and "input_ids"'),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", b'{"input_ids": [1, -100]}', "line 1 has ids from -100 to 1"),
        ("a.jsonl", b'{"input_ids": [1.5]}', "must list whole numbers, or messages"),
        ("a.jsonl", b'{"messages": [{"says": "a"}]}', r"a message with the keys \['says'\]"),
        ("a.jsonl", lines([{"messages": chat("a", [{"type": "text"}])}]).encode(), 'out "text"'),
        (
            "a.jsonl",
            lines([{"messages": chat("a", "b", roles=("user", "judge"))}]).encode(),
            "line 1: no judges",
        ),
        ("a.jsonl", b'{"text": ' + b"[" * 10**5, "nests more than 64"),
        (
            "a.jsonl",
            b'{"prompt": "a", "tools": [{"a": ' + b"[" * 70 + b"]" * 70 + b"}]}",
            "nests more than 64",
        ),
        ("a.jsonl", b'{"source": "a", "target": "b"}', 'needs "text"'),
        ("a.jsonl", b"", "too little text"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "abc"}')[:-9], "truncated or damaged"),
        ("a.txt", b" \n\n", "too little text"),
        ("a.txt", "tea\ncafé".encode("latin-1") + b" au lait", "line 2 is not valid utf-8"),
        ("a.txt", b"PAR1\0\0", "is not text"),
        ("a.csv", b"text,id\nfine,1\none, two,2", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", b'text\n"open\nnever closed', "line 2 is not valid CSV"),
        ("a.csv", b"My data\nwords\na", "no header that names a column of text. Line 1"),
        ("a.csv", b"text,\nhello, world", "line 2 has 2 cells, and the header has 1"),
        ("a.csv", b"text,text\na,b", "names a column twice"),
        ("a.parquet", parquet([{"text": "a"}])[:-3], "not a whole Parquet file"),
        ("a.zip", b"PK", "unpack it"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_data_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SmoothError, match=message):
        load(tmp_path / name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n")])
def test_a_record_past_the_limit_is_refused_without_reading_on(name, start, tmp_path):
    endless = gzip.compress(start.encode()) + gzip.compress(b"a" * 2**24) * 10**3
    (tmp_path / f"{name}.gz").write_bytes(endless)  # 16 GB of text
    with pytest.raises(SmoothError, match="more than 67,108,864 characters"):
        load(tmp_path / f"{name}.gz")


def test_a_tokenizer_of_another_model_is_refused():
    with pytest.raises(SmoothError, match="the model has 100 ids"):
        load(None, vocab_size=100)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zstd"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", *(f"utf-{n}-{e}" for n in (16, 32) for e in ("le", "be"))]
)
def test_the_content_decides_the_encoding_and_the_compression(name, encoding, tmp_path):
    mark = "\ufeff" if encoding.endswith("e") else ""
    data = (mark + lines(SHAPES["text"])).encode(encoding)
    for compress in COMPRESSIONS.values():
        (tmp_path / name).write_bytes(
            compress(data[:40]) + compress(data[40:])
        )  # as cat joins them
        assert decoded(load(tmp_path / name)) == EXPECTED
