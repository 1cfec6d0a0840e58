"""The command as a process of its own: its Ray, its traffic, its signals and its exit status."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from ray_smooth.actors.embedded import private_environment
from tests import command, tiny

pytestmark = pytest.mark.slow

FAST = ["engine=transformers", *command.SMALL]
WRONG_TABLE = """
from ray_smooth.architecture import MLP, Architecture, Linear, Norm, Stack

def blocks(config, index):  # it forgets that gate_proj reads the norm too
    up, down = Linear("mlp.up_proj"), Linear("mlp.down_proj")
    return [MLP(module="mlp", norm=Norm("post_attention_layernorm"), up=up, down=down)]

ARCHITECTURE = Architecture(model_types=["llama"], stacks=[Stack("layers", blocks)])
"""


def marked(mark):
    """The living processes that inherited this mark."""
    found = psutil.process_iter(["environ", "status"])
    return [
        p
        for p in found
        if (p.info["environ"] or {}).get("MARK") == mark and p.info["status"] != "zombie"
    ]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start(environment, *arguments):
    line = [*command.COMMAND, *map(str, arguments)]
    return subprocess.Popen(
        line,
        env=environment,
        cwd=command.ROOT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_site_table_fails_the_gate_and_publishes_nothing(dtype, checkpoint, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_TABLE)
    done = command.run(
        f"model={checkpoint('llama', dtype)}",
        f"output_dir={tmp_path / 'out'}",
        f"smooth.architecture={tmp_path / 'wrong.py'}",
        *FAST,
    )

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("Error: The gate failed")
    assert "Traceback" not in done.stderr
    assert not list((tmp_path / "out").rglob("model*"))


def test_ctrl_c_ends_the_embedded_ray(checkpoint, tmp_path):
    mark = uuid.uuid4().hex
    with command.guarded(MARK=mark) as environment:
        process = start(environment, f"model={checkpoint()}", f"output_dir={tmp_path}", *FAST)
        next(line for line in process.stderr if "Loading the model" in line)
        assert len(marked(mark)) > 2
        listening = {
            c.laddr.ip for p in marked(mark) for c in p.net_connections() if c.status == "LISTEN"
        }
        os.killpg(process.pid, signal.SIGINT)
        rest = process.communicate(timeout=120)[1]

    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert process.returncode == 130
    assert "Traceback" not in rest
    wait_until(lambda: not marked(mark), 30)


def test_a_kill_while_saving_leaves_nothing_that_loads_and_the_next_run_resumes(
    checkpoint, tmp_path
):
    mark, arguments = uuid.uuid4().hex, [f"model={checkpoint()}", f"output_dir={tmp_path}", *FAST]
    with command.guarded(MARK=mark) as environment:
        process = start(environment, *arguments)
        wait_until((tmp_path / ".unverified/model.safetensors").exists)
        process.kill()
        process.communicate()
        wait_until(lambda: not marked(mark))
        assert not (tmp_path / "model").exists()
        assert not list(tmp_path.rglob("config.json"))

        process = start(environment, *arguments)
        process.communicate(timeout=300)

    assert process.returncode == 0
    assert json.loads((tmp_path / "summary.json").read_text())["stages"]["search"]["reused"]
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(checkpoint())))
    wait_until(lambda: not marked(mark), 30)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def submit(tmp_path_factory):
    """`ray job submit` to a head of the test's own."""
    ray, port = str(Path(sys.executable).with_name("ray")), free_port()
    own = {"RAY_AUTH_TOKEN": uuid.uuid4().hex, "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}
    with private_environment() as private, command.guarded(**private, **own) as environment:
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        ports = [
            f"--port={free_port()}",
            f"--dashboard-port={port}",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        head = subprocess.Popen(
            [ray, "start", "--head", "--block", *ports], env=environment, stdout=subprocess.DEVNULL
        )

        def run(*line):
            return subprocess.run(
                line,
                env=environment,
                cwd=command.ROOT,
                capture_output=True,
                text=True,
                timeout=600,
            )

        try:
            wait_until(lambda: run(ray, "job", "list").returncode == 0)
            yield lambda *arguments: run(command.ROOT / "jobs/submit.sh", *arguments)
        finally:
            head.terminate()
            head.wait(60)


def test_ray_job_submit_runs_the_checkout_on_the_cluster(submit, checkpoint, tmp_path):
    rule = "smooth.exclude=['model.layers.[0]', '*.mlp']"  # quotes, globs and a space
    done = submit(f"model={checkpoint()}", f"output_dir={tmp_path}", rule, *FAST)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Starting a local Ray" not in done.stdout
    assert len(json.loads((tmp_path / "plan.json").read_text())["applied"]) == 2
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(checkpoint())))

    lost = submit(f"model={checkpoint()}", "output_dir=out")
    assert lost.returncode != 0
    assert "which Ray deletes" in lost.stdout
