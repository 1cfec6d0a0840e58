import functools
import logging
import signal
import sys

import pytest
import torch
from hypothesis import settings

from ray_smooth import pipeline
from ray_smooth.cli import main as cli
from ray_smooth.settings.schema import compose
from tests import stages, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny model. Tests must not change it."""

    @functools.cache
    def saved(name="llama", dtype="float32", **changes):
        model = tiny.build(name, **changes).to(getattr(torch, dtype))
        return tiny.save(model, tmp_path_factory.mktemp("model"))

    return saved


@pytest.fixture(scope="module")
def cluster():
    """One embedded Ray for the tests of a module."""
    from ray_smooth.actors.cluster import connect

    with connect(compose({"cluster.address": "local"}).cluster):
        yield


@pytest.fixture
def in_process(monkeypatch):
    """Runs every job of a test without Ray. Returns the workers, which list their tasks."""
    workers = stages.InProcess()
    monkeypatch.setattr(pipeline, "RayWorkers", lambda: workers)
    return workers


@pytest.fixture
def main(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and returns its error message or its output."""
    monkeypatch.setattr(cli, "collect_garbage_rarely", lambda: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(logging.getLogger("ray_smooth"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("ray_smooth"), "propagate", True)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ray-smooth", *map(str, arguments)])
        try:
            cli.main()
        except SystemExit as stop:
            return stop.code
        return capsys.readouterr().out

    return run
