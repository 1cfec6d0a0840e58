"""Broken lines, ambiguous tables and large records."""

import datetime
import json
import tracemalloc

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_smooth import SmoothError
from ray_smooth.corpus import json_values
from tests.test_corpus import chat, decoded, lines, load, texts

SKIP = {"data.on_error": "skip"}
GOOD = [{"text": f"{number} récits"} for number in range(200)]
TWO = ["<s>one two", "<s>three four"]


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (b'{"text": "cut he', "not JSON"),
        (b'{"messages": [', "not JSON"),
        (b'{"text":', "not JSON"),
        (b'"content": "its start is gone"}]}', "not JSON"),
        ('{"text": "é'.encode()[:-1], "not JSON"),
        (b'{"text": "caf\xe9"}', "not Unicode"),
        (b'{"words": "a"}', "of no known shape"),
        (b'{"text": 7}', "malformed"),
    ],
)
def test_a_broken_line_stops_the_run_or_is_skipped_and_counted(
    broken, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(json_values, "_BLOCK", 61)
    path, clean = tmp_path / "a.jsonl", tmp_path / "clean.jsonl"
    clean.write_text(lines(GOOD))
    path.write_bytes(
        b"".join([lines(GOOD[:77]).encode(), broken, b"\n", lines(GOOD[77:]).encode(), broken])
    )
    with pytest.raises(SmoothError, match=r"line 78.*set data\.on_error=skip"):
        load(path)
    found = texts(path, 50, settings=SKIP)
    assert decoded(found.calibration) == decoded(load(clean, 50))
    assert len(found.notes) == 1
    assert found.notes[0].startswith(f"Skipped 2 bad records ({cause}). The first: {path}, line 78")


@given(cut=st.integers(1, 60), place=st.integers(0, 5))
def test_a_line_cut_anywhere_costs_only_its_own_record(cut, place, tmp_path_factory):
    records = [{"messages": chat(f"a[{n}]", '{"b": "ü"}')} for n in range(6)]
    rows = [lines([record]).encode() for record in records]
    rows[place] = rows[place][:cut] + b"\n"
    path = tmp_path_factory.mktemp("cut") / "a.jsonl"
    path.write_bytes(b"".join(rows))
    expected = [f'<s>user: a[{n}]|assistant: {{"b": "ü"}}|' for n in range(6) if n != place]
    assert decoded(load(path, settings=SKIP)) == expected


def test_a_chat_that_the_template_refuses_is_replaced_by_another_at_every_seed(tmp_path):
    records = [{"messages": chat(str(number), "b")} for number in range(5)]
    records[2] = {"messages": chat("a", "b", roles=("user", "judge"))}
    (path := tmp_path / "a.jsonl").write_text(lines(records))
    with pytest.raises(SmoothError, match=r"line 3: no judges\. .*data\.on_error=skip"):
        load(path)
    for seed in range(8):
        found = texts(path, 4, seed=seed, settings=SKIP)
        assert [text[9] for text in decoded(found.calibration)] == list("0134")
    assert "1 bad records (refused by the chat template)" in texts(path, settings=SKIP).notes[0]


def test_bad_rows_of_a_table_are_skipped_unless_they_may_hide_others(tmp_path):
    (path := tmp_path / "a.csv").write_text('id,text\n1,one two\n2,a,b\n3,"a"b\n4,three four\n')
    found = texts(path, settings=SKIP)
    assert decoded(found.calibration) == TWO
    assert "Skipped 2 bad records (not valid CSV)" in found.notes[0]
    path.write_text('id,text\n1,one\n2,"never closed\n3,three\n')
    with pytest.raises(SmoothError, match="line 3 is not valid CSV"):
        load(path, settings=SKIP)


def test_skipping_every_record_is_an_error_that_gives_the_first_fault(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines([{"words": "a"}] * 3))
    with pytest.raises(SmoothError, match=r"No record can be read.*line 1 has the keys"):
        load(tmp_path / "a.jsonl", settings=SKIP)


@pytest.mark.parametrize(
    ("name", "content", "column", "note"),
    [
        ("a.txt", "n\ttext\n1\tone two\n2\tthree four\n", "text", None),
        ("a.dat", "n;Body\n1;one two\n2;three four\n", "body", None),
        ("a.csv", "Sales, by week\n\nn,text\n1,one two\n2,three four\n", None, "is on line 3"),
        ("a.tsv", "Export\nof May\t\ntext\none two\nthree four\n", None, "is on line 3"),
        (
            "a.json",
            json.dumps({"text": "Read me", "rows": [{"text": "one two"}, {"text": "three four"}]}),
            None,
            "lists records under 'rows'",
        ),
        (
            "a.json",
            json.dumps({"tags": ["a"], "rows": [{"text": "one two"}, {"text": "three four"}]}),
            None,
            None,
        ),
        (
            "a.jsonl",
            lines([{"text": "one two", "replies": [{"text": "so so"}]}, {"text": "three four"}]),
            None,
            "The text under 'replies' is not read",
        ),
    ],
)
def test_a_table_or_a_list_is_found_where_it_is(name, content, column, note, tmp_path):
    (tmp_path / name).write_text(content)
    found = texts(tmp_path / name, settings={"data.column": column})
    assert decoded(found.calibration) == TWO
    assert [note in one for one in found.notes] == [True] * bool(note)


def test_a_text_file_that_may_be_a_table_gets_a_note(tmp_path):
    (path := tmp_path / "a.txt").write_text("n\ttext\n1\tone two\n")
    assert "If it is a table, set data.column" in texts(path).notes[0]
    assert "names no 'body'" in texts(path, settings={"data.column": "body"}).notes[0]


def test_cells_that_pandas_wrote_as_python_lists_are_chats(tmp_path):
    asks, says = (str([turn]) for turn in chat("it's me", "hello"))
    quoted = asks.replace('"', '""')
    for content in (
        f'prompt,completion\n"{quoted}","{says}"\n',
        f'messages,chosen\n"{quoted}","{says[1:-1]}"\n',
    ):
        (tmp_path / "a.csv").write_text(content)
        assert decoded(load(tmp_path / "a.csv")) == ["<s>user: it's me|assistant: hello|"]
    (tmp_path / "a.csv").write_text(f'prompt\n"{says[:-1]}\n {says[1:]}"\n')  # as NumPy prints it
    with pytest.raises(SmoothError, match="line 2: 'prompt' looks like a list of messages"):
        load(tmp_path / "a.csv")


@pytest.mark.parametrize(("name", "separator"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_a_quote_that_may_swallow_rows_gets_a_note(name, separator, tmp_path):
    path = tmp_path / name
    path.write_text('n|text\n1|"Well\n2|so so\n3|a 7"\n4|end\n'.replace("|", separator))
    found = texts(path)
    assert decoded(found.calibration)[0] == "<s>Well\n2|so so\n3|a 7".replace("|", separator)
    assert ["line 2 runs over 3 lines that could be rows" in n for n in found.notes] == [True]
    path.write_text('n|text\n1|"def f():\n|return 1"\n'.replace("|", separator))
    found = texts(path)
    assert decoded(found.calibration) == [f"<s>def f():\n{separator}return 1"]
    assert not found.notes


def test_unused_columns_of_parquet_are_named_and_never_decoded(tmp_path):
    path, moment = tmp_path / "a.parquet", pa.timestamp("ns")
    turn = pa.struct({"role": pa.string(), "content": pa.string(), "at": moment})
    columns = {
        "messages": pa.array([[{"role": "user", "content": "a", "at": 1}]], pa.list_(turn)),
        "at": pa.array([1], moment),
        "day": pa.array([2**31 - 1], pa.date32()),  # past the last of Python's
        "review": ["very good"],
    }
    pq.write_table(pa.table(columns), path)
    start = pq.ParquetFile(path).metadata.row_group(0).column(5).dictionary_page_offset
    data = path.read_bytes()
    path.write_bytes(data[:start] + b"\xff" * 20 + data[start + 20 :])
    with pytest.raises(OSError, match="page header"):
        pq.read_table(path)
    found = texts(path)
    assert decoded(found.calibration) == ["<s>user: a|"]
    assert found.notes == [f"These columns of {path} are not read: ['review']."]


def test_unused_columns_of_a_dataset_are_named_too(tmp_path):
    rows = [{"text": "one two", "review": "very good", "day": datetime.date(2026, 1, 2)}]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path)
    assert texts(tmp_path).notes == [f"These columns of {tmp_path} are not read: ['review']."]


@pytest.mark.parametrize(
    "record",
    [
        lambda words: {"text": words},
        lambda words: {"messages": chat("a", words)},
        lambda words: {"prompt": "a", "completion": "b", "page": words},
    ],
)
def test_the_sample_holds_only_what_it_will_use_of_large_records(record, tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "_BLOCK", 4099)
    path = tmp_path / "a.jsonl"
    path.write_text(lines(record(f"{number:03} " * 50_000) for number in range(100)))
    tracemalloc.start()
    corpus = load(path, 100, length=32)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert corpus.sequences == 100
    assert peak < path.stat().st_size / 3


@pytest.mark.parametrize("write", ['"{} words"', ' {{"text": "{} words"}}'])
@pytest.mark.parametrize("junk", ['"cut', "[INFO] restarted", "2026-01-01 10:00 restarted"])
def test_reading_goes_on_after_a_broken_line_of_any_layout(write, junk, tmp_path):
    rows = [write.format(number) for number in range(9)]
    (tmp_path / "a.jsonl").write_text("\n".join([*rows[:4], junk, *rows[4:]]))
    found = texts(tmp_path / "a.jsonl", settings=SKIP)
    assert decoded(found.calibration) == [f"<s>{number} words" for number in range(9)]
    assert found.notes[0].startswith("Skipped 1 bad records (not JSON)")


def test_records_in_files_of_their_own_are_no_wrappers(tmp_path):
    for number, words in enumerate(("one two", "three four")):
        record = {"text": words, "items": [{"text": "Paris"}]}
        (tmp_path / f"{number}.json").write_text(json.dumps(record))
    assert decoded(load(tmp_path)) == TWO


def test_a_null_column_of_images_leaves_no_remark(tmp_path):
    images = pa.array([None], pa.list_(pa.string()))
    pq.write_table(pa.table({"messages": [chat("a", "b")], "images": images}), tmp_path / "a.pq")
    assert [note.split()[1] for note in texts(tmp_path / "a.pq").notes] == ["columns"]
