"""The command as a process of its own: its Ray, its traffic, its signals and its exit status."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.request import urlopen

import psutil
import pytest

from tests import command
from tests.command import wait_until
from tests.marks import in_ci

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
    found = psutil.process_iter(["environ", "status", "cmdline"])
    return [
        p
        for p in found
        if (p.info["environ"] or {}).get("MARK") == mark and p.info["status"] != "zombie"
    ]


def each(processes, method):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            yield getattr(process, method)()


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


@pytest.mark.matrix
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
    assert not list((tmp_path / "out").rglob("model.safetensors"))


@pytest.mark.parametrize("dashboard", in_ci([False], [True]))
def test_the_embedded_ray_has_a_dashboard_only_on_request_and_ends_at_ctrl_c(
    dashboard, checkpoint, tmp_path, capfd
):
    mark = uuid.uuid4().hex
    arguments = [
        f"model={checkpoint()}",
        f"output_dir={tmp_path}",
        f"cluster.dashboard={dashboard}",
    ]
    with command.guarded(MARK=mark) as environment:
        process = start(environment, *arguments, *FAST)
        log = "".join(takewhile(lambda line: "Loading the model" not in line, process.stderr))
        ours = {*marked(mark), *psutil.Process(process.pid).children(recursive=True)}
        programs = {Path(word).name for words in each(ours, "cmdline") for word in words}
        assert "raylet" in programs
        pages = [urlopen(url).read() for url in re.findall(r"Dashboard: (\S+)", log)]
        assert [b"Ray Dashboard" in page for page in pages] == [True] * dashboard
        sockets = [c for found in each(ours, "net_connections") for c in found]
        listening = {c.laddr.ip for c in sockets if c.status == "LISTEN"}
        os.killpg(process.pid, signal.SIGINT)
        rest = process.communicate(timeout=120)[1]

    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert process.returncode == 130, rest
    assert "Traceback" not in rest
    assert "(raylet)" not in capfd.readouterr().out  # Ray reports there on a node that died
    wait_until(lambda: not marked(mark), 30)


@pytest.mark.matrix
def test_a_killed_driver_leaves_nothing_that_loads_and_the_same_command_resumes(
    checkpoint, tmp_path
):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(10**4, 3 * 10**4))))
    long = [f"data.path={tmp_path / 'text.txt'}", "data.samples=200", "data.length=512"]
    mark, out = uuid.uuid4().hex, tmp_path / "out"
    arguments = [
        f"model={checkpoint()}",
        *FAST,
        *long,
        "cluster.searchers=1",
        "cluster.converters=1",
    ]
    with command.guarded(MARK=mark) as environment:
        logs = []
        for sign in ("calibrate/totals.npz", "convert/model/model.safetensors"):
            process = start(environment, *arguments, f"output_dir={out}")
            wait_until((out / ".unverified" / sign).exists)
            process.kill()
            logs.append(process.communicate()[1])
            wait_until(lambda: not marked(mark))
            assert not list(out.rglob("config.json"))
    for folder in (out, tmp_path / "undisturbed"):
        command.succeed(*arguments, f"output_dir={folder}", MARK=mark)

    assert re.search(r"Going on after \d+ of 17 chunks", logs[1])
    assert json.loads((out / "summary.json").read_text())["stages"]["search"]["reused"]
    command.assert_same_results(out, tmp_path / "undisturbed")
    wait_until(lambda: not marked(mark), 30)


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_self_test_passes_and_leaves_nothing(ranks, tmp_path):
    mark, engine = uuid.uuid4().hex, "vllm" if ranks > 1 else "transformers"
    sized = [f"engine={engine}", f"engine.tensor_parallel_size={ranks}"]
    sized.append("quant=fp8_dynamic")  # vLLM's int8 kernel is inexact on a CPU without VNNI
    done = command.succeed("self_test=true", f"output_dir={tmp_path}", *sized, MARK=mark)
    dense, mixture, verdict = done.stdout.splitlines()
    assert dense.startswith(f"dense: {engine} at tensor parallel {ranks} matches")
    assert ("vLLM serves its export as evaluated" in dense) == (engine == "vllm")
    assert mixture.startswith("MoE: ")
    assert verdict == "The self-test passed."
    assert not list(tmp_path.iterdir())
    wait_until(lambda: not marked(mark), 30)


@pytest.mark.matrix
def test_the_self_test_fails_on_a_server_that_disagrees_and_names_no_removed_file(tmp_path):
    strict = "from ray_smooth.evaluation import agreement; agreement._MARGIN = 0"
    (tmp_path / "strict.py").write_text(f"{strict}; from ray_smooth.cli import main; main.main()")
    program = [sys.executable, tmp_path / "strict.py"]
    done = command.run("self_test=true", "engine=vllm", "quant=fp8_dynamic", command=program)
    assert done.returncode == 1
    error = done.stderr.rpartition("Error: ")[2]
    assert error.startswith("The self-test failed. The server does not compute what was evaluated")
    assert "served.json" not in error


BROKEN_TAP = """
from ray_smooth.cli import main as cli
from ray_smooth.plan.families import llama
llama.FUSED_IN_VLLM["mlp.gate_proj"] = "self_attn.qkv_proj"  # as wide, and the wrong activation
cli.main()
"""


@pytest.mark.matrix
def test_the_self_test_fails_when_a_tap_is_broken(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN_TAP)
    mark, program = uuid.uuid4().hex, [sys.executable, tmp_path / "broken.py"]
    done = command.run("self_test=true", "engine=vllm", command=program, MARK=mark)
    assert done.returncode == 1
    assert re.search(r"Error: The self-test failed: .* at \S+mlp\.gate_proj\.input", done.stderr)
    wait_until(lambda: not marked(mark), 30)
