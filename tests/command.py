"""Runs the command line as a user would, and watches its traffic."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "ray_smooth"]
SMALL = ["data.samples=12", "data.length=128", "calibrate.rows=256", "evaluate.samples=0"]
SMALL.append("data.generate=false")


@contextmanager
def guarded(**more):
    """An environment without Ray's or vLLM's settings, so that the product must make its own."""
    ours = ("RAY_", "VLLM_", "GLOO_", "DO_NOT_TRACK")
    clean = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with tempfile.NamedTemporaryFile("r") as log:
        guard = {"PYTHONPATH": str(ROOT / "tests" / "guard"), "OUTSIDE_LOG": log.name}
        yield clean | guard | {"HF_HUB_OFFLINE": "1"} | more
        attempts = log.read()
        assert not attempts, f"Traffic was aimed off the machine:\n{attempts}"


def run(*arguments, command=COMMAND, cwd=ROOT, **variables):
    with guarded(**variables) as environment:
        line = [*command, *map(str, arguments)]
        return subprocess.run(
            line, env=environment, cwd=cwd, capture_output=True, text=True, timeout=900
        )


def succeed(*arguments, **options):
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def results(folder):
    """The bytes of all that a run makes, apart from its account of itself."""
    ours = ("model", "quantized", "stats", "levels", "scales.safetensors", "search.parquet")
    found = {path: data for path, data in contents(folder).items() if path.parts[0] in ours}
    found.pop(Path("quantized/README.md"), None)
    assert Path("scales.safetensors") in found
    return found


def assert_same_results(folder, expected):
    found, wanted = results(folder), results(expected)
    assert [str(path) for path in {*found, *wanted} if found.get(path) != wanted.get(path)] == []


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
