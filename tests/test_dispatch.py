"""The dispatcher's rules, with groups that need no Ray."""

import time
from types import SimpleNamespace

import pytest

from ray_smooth import SmoothError
from ray_smooth.actors import dispatch
from ray_smooth.actors.waiting import ActorLost
from ray_smooth.report import ranking
from ray_smooth.settings.schema import compose


class FakeGroup:
    label, cluster = "group", compose({"cluster.retries": 1}).cluster

    pulse = SimpleNamespace(read=None)

    def __init__(self, lost):
        self.start(None)
        self.lost = lost

    def start(self, check):
        self.actors, self.started, self.lost = [self], time.monotonic(), False

    def close(self):
        self.actors = []
        time.sleep(0.05)  # the others take the task first


def run(groups, names, monkeypatch):
    def results(calls, *_):
        ((group, name),) = calls
        if group.lost or name == "poison":
            raise ActorLost("died")
        return [name]

    monkeypatch.setattr(dispatch, "results", results)
    done = []
    dispatch.dispatch(
        groups,
        [dispatch.Task(name, print, ()) for name in names],
        submit=lambda actor, task: (actor, task.name),
        done=lambda _, result: done.append(result),
        retried=lambda: None,
    )
    return done


def test_groups_that_went_with_one_node_count_as_one_failure(monkeypatch):
    assert run([FakeGroup(lost=True) for _ in range(6)], ["a"], monkeypatch) == ["a"]


def test_a_task_that_kills_new_groups_too_is_given_up(monkeypatch):
    with pytest.raises(SmoothError, match="Gave up on poison after 2 tries: died"):
        run([FakeGroup(lost=False) for _ in range(3)], ["a", "poison"], monkeypatch)


@pytest.mark.parametrize("texts", ["aa", "ab"])
def test_a_sweep_warns_when_its_runs_were_scored_on_different_text(texts, tmp_path):
    runs = [
        ranking.finished(str(n), [], {"quality": {"smoothed": {"kl": 1 + n}, "digest": text}}, "")
        for n, text in enumerate(texts)
    ]
    assert ("different text" in ranking.save_page(tmp_path, runs)) == (texts == "ab")
