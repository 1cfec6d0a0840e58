"""The dispatcher's rules, with crews that need no Ray."""

import time
from types import SimpleNamespace

import pytest

from ray_smooth import SmoothError
from ray_smooth.actors import dispatch
from ray_smooth.actors.waiting import Lost
from ray_smooth.config import compose
from ray_smooth.report import ranking


class FakeCrew:
    label, cluster = "crew", compose({"cluster.retries": 1}).cluster

    def __init__(self, lost):
        self.start(None)
        self.lost = lost

    def start(self, check):
        method = SimpleNamespace(options=lambda name: SimpleNamespace(remote=lambda: (self, name)))
        self.actors, self.started, self.lost = (
            [SimpleNamespace(run=method)],
            time.monotonic(),
            False,
        )

    def close(self):
        self.actors = []
        time.sleep(0.05)  # the others take the task first


def run(crews, names, monkeypatch):
    def results(calls, *_):
        ((crew, name),) = calls
        if crew.lost or name == "poison":
            raise Lost("died")
        return [name]

    monkeypatch.setattr(dispatch, "results", results)
    done = []
    dispatch.dispatch(
        crews, [dispatch.Task(n, "run", (), done.append) for n in names], lambda: None
    )
    return done


def test_crews_that_went_with_one_node_count_as_one_failure(monkeypatch):
    assert run([FakeCrew(lost=True) for _ in range(6)], ["a"], monkeypatch) == ["a"]


def test_a_task_that_kills_new_crews_too_is_given_up(monkeypatch):
    with pytest.raises(SmoothError, match="Gave up on poison after 2 tries: died"):
        run([FakeCrew(lost=False) for _ in range(3)], ["a", "poison"], monkeypatch)


@pytest.mark.parametrize("texts", ["aa", "ab"])
def test_a_sweep_warns_when_its_runs_were_scored_on_different_text(texts, tmp_path):
    runs = [
        ranking.finished(str(n), [], {"quality": {"smoothed": {"kl": 1 + n}, "digest": text}})
        for n, text in enumerate(texts)
    ]
    assert ("different text" in ranking.save_page(tmp_path, runs)) == (texts == "ab")
