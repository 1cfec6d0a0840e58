"""The judge of stored results, and the notes that travel with them."""

import json

import pytest

from ray_smooth.run.saved import Origin, Saved
from ray_smooth.utils.files import list_files
from ray_smooth.utils.notes import collecting, note
from ray_smooth.utils.records import StageRecord
from tests import stages
from tests.test_checkpoints import edited
from tests.test_reuse import redone

ORIGIN = Origin({"model": "a", "weights": "w"}, {"scales": "1"})


class Count(StageRecord):
    count: int


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_text("whole")
    saved = Saved(tmp_path / "record.json", Count, lambda: ORIGIN)
    assert saved.status() == "missing"
    saved.save({"count": 3, "files": list_files(tmp_path, ["data"])})
    assert saved.load().count == 3
    return saved.path


@pytest.mark.parametrize(
    ("origin", "status"),
    [
        (ORIGIN, "fresh"),
        (ORIGIN.plus({}, scales=None), "fresh"),
        (ORIGIN.plus({}, scales="2"), "stale"),
        (ORIGIN.plus({}, levels="1"), "stale"),
        (ORIGIN.plus({"model": "b"}, scales="2"), "other_settings"),
        (ORIGIN.plus({"seed": 0}), "other_settings"),
    ],
)
def test_a_result_is_judged_by_its_origin(origin, status, path):
    saved = Saved(path, Count, lambda: origin)
    assert (saved.status(), saved.load() is not None) == (status, status == "fresh")


@pytest.mark.parametrize(
    ("name", "old", "new"), [("data", "w", "x"), ("record.json", 't": 3', 't": 4')]
)
def test_a_changed_byte_is_damage(name, old, new, path):
    file = path.with_name(name)
    file.write_text(file.read_text().replace(old, new))
    assert Saved(path, Count, lambda: ORIGIN).status() == "damaged"


@pytest.mark.parametrize(("presumed", "status"), [((), "other_settings"), (("weights",), "fresh")])
def test_weights_that_format_1_did_not_record_count_only_if_presumed(presumed, status, path):
    path.write_text(json.dumps({"format_version": 1, "inputs": {"model": "a"}, "count": 3}))
    origin = Origin(ORIGIN.inputs, ORIGIN.built_from, frozenset(presumed))
    assert Saved(path, Count, lambda: origin).status() == status


def test_a_note_is_logged_once_and_a_silent_one_never(caplog):
    with collecting() as outer:
        note("a")
        with collecting() as inner, collecting(silent=True) as held:
            note("b")
        with collecting() as again:
            note("a", "c")
    assert (outer, inner, held, again) == (["a", "c"], [], ["b"], ["a", "c"])
    assert caplog.messages == ["a", "c"]


@pytest.mark.parametrize("samples", [0, 1])
def test_a_tasks_note_reaches_the_summary_and_that_of_a_rerun(samples, checkpoint, tmp_path):
    def overflow(tensors):
        tensors["lm_head.weight"].fill_(6e4)[::2] *= -1

    source = edited(checkpoint("llama", "float16"), tmp_path / "source", overflow)
    settings = {"evaluate.samples": samples, "evaluate.max_kl": None}
    settings["evaluate.require_gain"] = False
    first, second = (stages.run(source, tmp_path / "out", **settings) for _ in range(2))
    assert redone(second) == []
    assert sum("overflows in float16" in one for one in first.summary["notes"]) == 1
    assert second.summary["notes"] == first.summary["notes"]
