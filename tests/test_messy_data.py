"""Broken lines, ambiguous tables and large records."""

import datetime
import json
import re
import tracemalloc

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_smooth import SmoothError
from ray_smooth.corpus import json_values, windows
from tests.chats import sequences
from tests.test_corpus import chat, decoded, lines, load, table, texts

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


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("columns", [1, 2])
@pytest.mark.parametrize("odd", [{}, {40: " indented"}, {40: 'an empty "" pair'}, {2: '"a ""b"""'}])
def test_two_stray_quotes_never_join_rows_in_silence(name, columns, odd, tmp_path):
    cells = [odd.get(number, f"row {number}") for number in range(1, 101)]
    cells[9], cells[89] = '"Well then', 'a screen of 27"'
    separator, path = "," if name == "a.csv" else "\t", tmp_path / name
    rows = [separator.join(["kind", cell][-columns:]) for cell in ("text", *cells)]
    path.write_text("\n".join(rows))

    with pytest.raises(SmoothError, match=r"The quote at .*line 11 runs over 81 lines"):
        load(path)
    assert decoded(load(path, settings={"data.quotes": "text"})) == [f"<s>{c}" for c in cells]
    assert load(path, settings={"data.quotes": "csv"}).sequences == 20


@pytest.mark.parametrize("header", ["text", "n\ttext"])
def test_a_tsv_without_quoting_is_read_as_typed(header, tmp_path):
    cells = ['"Hello" she said', '"All of it."', 'a 7" nail', "plain"]
    rows = [header.replace("n", "1").replace("text", cell) for cell in cells]
    (tmp_path / "a.tsv").write_text("\n".join([header, *rows]))
    assert decoded(load(tmp_path / "a.tsv")) == [f"<s>{cell}" for cell in cells]


@given(
    cells=st.lists(st.text('ab ,\t"\n', max_size=8).map("x{}x".format), min_size=1, max_size=12),
    separator=st.sampled_from(",\t"),
    more=st.sampled_from([{}, {"n": "1"}]),
)
def test_a_table_from_a_csv_writer_is_never_misread(cells, separator, more, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(table([more | {"text": cell} for cell in cells], separator))
    try:
        found = load(path)
    except SmoothError as error:
        found = load(path, settings={"data.quotes": "csv"} if "The quote at" in str(error) else {})
    assert decoded(found) == [f"<s>{cell}" for cell in cells]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize("index", [[0, 1], [70, 3]])
def test_each_layout_of_pandas_json_is_read(orient, index, tmp_path):
    frame = pd.DataFrame({"text": ["one two", "three four"], "n": [1, 2]}, index)
    frame.to_json(tmp_path / "a.json", orient=orient)
    assert decoded(load(tmp_path / "a.json")) == TWO


@pytest.mark.parametrize(
    ("before", "after", "end"),
    [
        ([], [256] * 95, []),
        ([256] * 95, [], []),
        ([256], [256] * 2, []),
        ([], [258] * 95, [258]),  # the end token pads too, and the first one is real
        ([], [0] * 95, [0]),  # nothing declares this one
    ],
)
def test_padding_without_a_mask_is_not_calibrated(before, after, end, tmp_path):
    ids, path = [257, 7, 7, 256, 9], tmp_path / "a.jsonl"
    path.write_text(lines([{"input_ids": [*before, *ids, *after]}]))
    assert sequences(load(path)) == [ids + end]
    padded = [*before, *ids, *after]
    path.write_text(lines([{"input_ids": padded, "attention_mask": [1] * len(padded)}]))
    assert sequences(load(path)) == [padded]


@pytest.mark.parametrize("samples", [3, 400])
def test_each_window_of_plain_text_is_named_by_its_file_and_line(samples, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_BLOCK", 700)
    for name in "ab":
        rows = (f"{name}{line:04}.{name}{line:04}" * (line % 7 > 1) for line in range(1, 900))
        (tmp_path / f"{name}.txt").write_text("\n".join(rows))
    corpus = load(tmp_path, samples, length=40)
    for text, place in zip(decoded(corpus), corpus.places, strict=True):
        if (whole := re.search(r"([ab])(\d{4})", text)) and not place.endswith("a.txt, line 899"):
            name, line = re.fullmatch(r".*/([ab])\.txt, line (\d+)", place).groups()
            assert (name, int(line)) == (whole[1], pytest.approx(int(whole[2]), abs=3))
    assert len(set(corpus.places)) == samples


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
