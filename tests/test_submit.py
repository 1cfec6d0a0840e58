"""The scripts in jobs/, against a real Ray head with its dashboard and token authentication."""

import configparser
import json
import os
import random
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml
from ray.runtime_env import RuntimeEnv

from ray_smooth.actors.embedded import private_environment
from ray_smooth.actors.metrics import METRICS
from tests import command, tiny
from tests.command import wait_until
from tests.test_checkpoints import edited

JOBS = command.ROOT / "jobs"


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_ports(count):
    """Above Ray's workers' ports, and below those that the kernel may give to anyone meanwhile."""
    return list(islice(filterfalse(is_open, range(random.randrange(20000, 32000), 32768)), count))


class Head:
    def __init__(self, environment, metrics_port):
        self.environment, self.metrics_port = environment, metrics_port

    def run(self, *line):
        return subprocess.run(
            line, env=self.environment, cwd="/", capture_output=True, text=True, timeout=600
        )

    def succeed(self, *line):
        done = self.run(*line)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def get(self, url):
        token = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        with urllib.request.urlopen(urllib.request.Request(url, headers=token)) as answer:
            return answer.read().decode()

    def api(self, path):
        return json.loads(self.get(f"{self.environment['RAY_API_SERVER_ADDRESS']}/api/{path}"))

    def status(self):
        return max(self.api("jobs/"), key=lambda job: job["start_time"])["status"]

    def metrics(self):
        text = self.get(f"http://127.0.0.1:{self.metrics_port}/metrics")
        found = re.findall(r'^ray_smooth_(\w+)\{.*stage="(\w+)".*\} (\S+)$', text, re.M)
        return {(name, stage): float(value) for name, stage, value in found}


@pytest.fixture(scope="module")
def head():
    names = ("port", "dashboard-port", "dashboard-agent-listen-port", "metrics-export-port")
    ports = dict(zip(names, free_ports(4), strict=True))
    own = {
        "RAY_AUTH_TOKEN": uuid.uuid4().hex,
        "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{ports['dashboard-port']}",
        "RAY_metrics_report_interval_ms": "500",  # a tiny job's stages are shorter than the default
    }
    with (
        # A job finds its cluster through a file in this folder, which other tests' Rays overwrite.
        TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder,
        private_environment() as private,
        command.guarded(**private, **own, RAY_TMPDIR=folder) as environment,
    ):
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
        line = ["ray", "start", "--head", "--block", *(f"--{k}={v}" for k, v in ports.items())]
        process = subprocess.Popen(line, env=environment, stdout=subprocess.DEVNULL)
        started = Head(environment, ports["metrics-export-port"])
        try:
            wait_until(lambda: started.run("ray", "job", "list").returncode == 0)
            wait_until(lambda: is_open(started.metrics_port))  # the node starts after the API
            wait_until(Path(folder, "ray", "ray_current_cluster").exists)
            yield started
        finally:
            process.terminate()
            process.wait(60)


@pytest.mark.slow
def test_a_submitted_job_succeeds_with_its_metrics_and_readable_names(head, checkpoint, tmp_path):
    rule = "smooth.exclude=['model.layers.[0]', '*.mlp']"  # quotes, globs and a space
    arguments = [f"model={checkpoint()}", f"output_dir={tmp_path}", rule, "engine=transformers"]
    seen = {}
    with ThreadPoolExecutor() as pool:
        job = pool.submit(head.succeed, JOBS / "submit.sh", *arguments, *command.SMALL[:-1])
        while not job.done():
            seen |= head.metrics()
            time.sleep(0.5)
    log = job.result()
    seen |= head.metrics()

    assert head.status() == "SUCCEEDED"
    assert "Starting a local Ray" not in log
    assert "\r" not in log
    assert len(log.splitlines()) < 60
    assert len(json.loads((tmp_path / "plan.json").read_text())["applied"]) == 2
    tiny.assert_same_logits(tiny.load(tmp_path / "model"), tiny.logits(tiny.load(checkpoint())))
    assert {name for name, _ in seen} == set(METRICS)
    assert (seen["progress", "calibrate"], seen["stage", "calibrate"]) == (1, 0)
    assert (seen["sites_searched", "all"], seen["retries", "all"]) == (2, 0)
    assert seen["bytes_written", "all"] == sum(
        x.nbytes for x in tiny.tensors(checkpoint()).values()
    )
    assert 0 < seen["gate_error", "all"] < 1e-4 < seen["tokens_per_second", "all"]
    tasks, actors = (
        head.api(f"v0/{kind}?detail=1")["data"]["result"]["result"] for kind in ("tasks", "actors")
    )
    assert {
        "calibrate chunk 0",
        "search, round model.layers.1",
        "verify model/model.safetensors",
    } <= {t["name"] for t in tasks}
    assert {"collector of replica 0", "reducer", "worker 0"} <= {a["repr_name"] for a in actors}
    assert {actor["state"] for actor in actors if actor["class_name"] != "JobSupervisor"} == {
        "DEAD"
    }


@pytest.mark.slow
@pytest.mark.matrix
def test_results_and_models_in_the_checkout_are_not_sent(head, checkpoint, tmp_path):
    for name in ("ray_smooth", "patches", "conf", "jobs"):
        shutil.copytree(command.ROOT / name, tmp_path / name)
    shutil.copy(command.ROOT / ".rayignore", tmp_path)
    (tmp_path / "ids.jsonl").write_text("".join(f"[{n}, 2, 3, 4]\n" for n in range(9)))
    (tmp_path / "merged").mkdir()
    (tmp_path / "merged/model.safetensors").write_bytes(random.Random(0).randbytes(110 << 20))
    line = [f"model={checkpoint()}", "data.path=ids.jsonl", "stage=plan"]
    assert "sites to smooth" in head.succeed(tmp_path / "jobs/submit.sh", *line)


@pytest.mark.slow
@pytest.mark.matrix
def test_a_bad_job_fails_with_the_cause_in_its_last_lines(head, checkpoint):
    done = head.run(JOBS / "submit.sh", f"model={checkpoint()}", "output_dir=out")
    assert done.returncode != 0
    assert head.status() == "FAILED"
    assert "which Ray deletes" in "".join(done.stdout.splitlines()[-4:])


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_hy3_in_two_phases_gives_the_bytes_of_one_shot(engine, head, checkpoint, tmp_path):
    plain = checkpoint("hy_v3", "bfloat16", num_nextn_predict_layers=1)
    model = edited(plain, tmp_path / "hy3", tiny.add_prediction_layer)
    sized = [f"engine={engine}", f"engine.tensor_parallel_size={1 + (engine == 'vllm')}"]
    for script, folder in [("hy3", "one"), ("hy3_calibrate", "two"), ("hy3_convert", "two")]:
        assert not (tmp_path / folder / "model").exists()
        head.succeed(
            JOBS / f"{script}.sh",
            f"model={model}",
            f"output_dir={tmp_path / folder}",
            "export=true",
            *sized,
        )

    command.assert_same_results(tmp_path / "two", tmp_path / "one")
    stages = json.loads((tmp_path / "two/summary.json").read_text())["stages"]
    assert [name for name, stage in stages.items() if not stage["reused"]] == ["convert"]
    changed = tiny.changed(tiny.tensors(model), tiny.tensors(tmp_path / "two/model"))
    assert {name.split(".")[2] for name in changed} == set("012")  # 3 predicts further tokens
    assert {name.split(".")[-2] for name in changed} == {"up_proj", "down_proj"}


def test_the_runtime_environment_installs_what_the_package_needs():
    package = configparser.ConfigParser()
    package.read(command.ROOT / "setup.cfg")
    needed = (
        package["options"]["install_requires"] + package["options.extras_require"]["vllm"]
    ).split()
    environment = RuntimeEnv(**yaml.safe_load((JOBS / "runtime_env.yaml").read_text()))
    assert environment["pip"]["packages"] == [
        name for name in needed if not name.startswith("ray[")
    ]


def test_the_grafana_dashboard_plots_every_metric():
    panels = json.loads((JOBS / "grafana.json").read_text())["panels"]
    plotted = [re.search(r"ray_smooth_(\w+)", panel["targets"][0]["expr"])[1] for panel in panels]
    assert plotted == list(METRICS)


def test_the_rayjobs_entrypoint_is_valid(main, monkeypatch):
    seen = []
    monkeypatch.setattr("ray_smooth.api.run", seen.append)
    spec = yaml.safe_load((JOBS / "rayjob.yaml").read_text())["spec"]
    main(*spec["entrypoint"].split()[3:])
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    gpus = int(group["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert seen[0].engine.tensor_parallel_size == gpus * group["replicas"]
