"""Models, data and results in an S3 store on loopback.

The store is moto's server, unless RAY_SMOOTH_TEST_S3 names another on this machine.
"""

import json
import logging
import os
import re
import signal
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import boto3
import pytest
from moto.server import DomainDispatcherApplication, ThreadedMotoServer, create_backend_app
from werkzeug.serving import make_server

from ray_smooth import SmoothError
from ray_smooth.remote import download, store
from ray_smooth.remote.destination import LEDGER
from ray_smooth.remote.store import Store
from tests import command, stages, tiny
from tests.test_corpus import lines

KEY, SECRET = "made-up-key", "made-up-secret"
RECORDS = [{"text": f"{number} " * 40} for number in range(20)]
PAGES = {"report.html", "summary.json", LEDGER}  # they tell how long each stage took, and when


@pytest.fixture(scope="module")
def variables():
    server = None
    if not (endpoint := os.environ.get("RAY_SMOOTH_TEST_S3")):
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    values = {"AWS_ENDPOINT_URL": endpoint, "AWS_EC2_METADATA_DISABLED": "true"}
    values |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    values |= {"AWS_REGION": "us-east-1", "AWS_DEFAULT_REGION": "us-east-1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in values.items():
            patch.setenv(name, value)
        yield values
    if server:
        server.stop()


class Bucket:
    """Seen through another client than the product's."""

    def __init__(self):
        self.client, self.name = boto3.client("s3"), f"b-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def put_folder(self, prefix, folder):
        for path, data in command.contents(folder).items():
            self.put(f"{prefix}/{path}", data)
        return f"{self.url}/{prefix}"

    def objects(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/")
        keys = [one["Key"] for one in listed.get("Contents", ()) if not one["Key"].endswith("/")]
        read = lambda key: self.client.get_object(Bucket=self.name, Key=key)["Body"].read()  # noqa: E731
        return {key.removeprefix(f"{prefix}/"): read(key) for key in keys}


@pytest.fixture
def bucket(variables):
    return Bucket()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny.save(tiny.build("llama"), tmp_path_factory.mktemp("m"), max_shard_size="100KB")


def published(folder):
    found = {str(path): data for path, data in command.contents(folder).items()}
    return {n: data for n, data in found.items() if n.split("/")[0] in ("model", "quantized")}


def checkpoints(objects):
    return {name: data for name, data in objects.items() if name not in PAGES}


@pytest.fixture
def calls(monkeypatch):
    """The names that were read, written and deleted, in order."""
    seen = []

    def watched(verb, method):
        def call(self, name, *args):
            seen.append((verb, name, *args))
            return method(self, name, *args)

        return call

    for verb in ("read", "write", "delete"):
        monkeypatch.setattr(Store, verb, watched(verb, getattr(Store, verb)))
    return seen


def test_a_job_from_and_to_a_store_gives_the_bytes_of_a_local_one(
    bucket, sharded, tmp_path, calls, caplog
):
    (tmp_path / "a.jsonl").write_text(lines(RECORDS))
    (tmp_path / "b.txt").write_text("Other words. " * 30)
    settings = {"export": True, "evaluate.samples": 2}
    paths = {"data.path": tmp_path / "a.jsonl", "evaluate.path": tmp_path / "b.txt"}
    local = stages.run(sharded, tmp_path / "local", **settings, **paths)
    model = bucket.put_folder("my models/é", sharded)
    bucket.put("my models/é/pytorch_model.bin", b"other weights")
    settings |= {key: bucket.put(path.name, path.read_bytes()) for key, path in paths.items()}
    settings["upload_to"] = f"{bucket.url}/run"

    with caplog.at_level(logging.INFO, "ray_smooth"):
        result = stages.run(model, tmp_path / "out", **settings)

    sent, expected = checkpoints(bucket.objects("run")), published(tmp_path / "local")
    assert b"s3:" not in sent.pop("quantized/README.md") != expected.pop("quantized/README.md")
    assert sent == expected
    assert json.loads(bucket.objects("run")["summary.json"])["settings"]["model"] == model
    assert result.summary["quality"]["smoothed"] == local.summary["quality"]["smoothed"]
    assert result.summary["left_out"] == ["pytorch_model.bin"]
    assert ("read", "pytorch_model.bin") not in [call[:2] for call in calls]
    for folder in ("model", "quantized"):
        written = [
            name for verb, name, *_ in calls if verb == "write" and folder in name.split("/")
        ]
        assert written.index(f"{folder}/config.json") == len(written) - 1
    everything = b"".join([*command.contents(tmp_path / "out").values(), caplog.text.encode()])
    assert [word for word in (KEY, SECRET) if word.encode() in everything] == []

    calls.clear()
    again = stages.run(model, tmp_path / "out", **settings)
    assert all(stage["reused"] for stage in again.summary["stages"].values())
    assert {call[1] for call in calls} == PAGES


KILLED = """
import os, signal, sys, threading
from ray_smooth import pipeline
from ray_smooth.cli import main as cli
from ray_smooth.remote.store import Store
from tests import stages

pipeline.RayWorkers, opened, real = stages.InProcess, [], Store._open_to_write

class Dying:
    def __init__(self, file): self.file = file
    def __enter__(self): return self
    def __exit__(self, *_): pass
    def write(self, block):
        self.file.write(block[:100])
        os.kill(os.getpid(), signal.SIGKILL)

def open_to_write(self, name):
    file = real(self, name)
    return Dying(file) if name.startswith("quantized/model-00003") else file

Store._open_to_write = open_to_write
cli.main()
"""


@pytest.mark.slow
@pytest.mark.matrix
def test_after_a_kill_in_mid_upload_the_same_command_ends_with_the_same_objects(
    bucket, sharded, variables, tmp_path, main, in_process, calls
):
    line = [f"model={bucket.put_folder('m', sharded)}", f"output_dir={tmp_path / 'out'}"]
    line += [f"data.path={bucket.put('a.jsonl', lines(RECORDS))}", f"upload_to={bucket.url}/run"]
    line += ["export=true", "engine=transformers", *command.SMALL]
    done = command.run(*line, command=[sys.executable, "-c", KILLED], **variables)
    assert done.returncode == -signal.SIGKILL, done.stderr
    half = bucket.objects("run")
    assert ("model/config.json" in half, "quantized/config.json" in half) == (True, False)

    assert f"Upload:     {bucket.url}/run" in main(*line)

    assert checkpoints(bucket.objects("run")) == published(tmp_path / "out")
    assert bucket.objects("run").keys() > PAGES
    assert not [call for call in calls if call[1].startswith("model/")]


def test_a_new_result_replaces_the_old_one_and_nothing_of_others(
    bucket, sharded, checkpoint, tmp_path, calls
):
    settings = {"upload_to": f"{bucket.url}/run", "stage": "convert"}
    stages.run(checkpoint(), tmp_path / "a", **settings)
    theirs = {"model/notes.txt": b"mine", "model/colleague/model.safetensors": b"weights"}
    for name, data in theirs.items():
        bucket.put(f"run/{name}", data)
    with pytest.raises(SmoothError, match=r"already holds model/.*overwrite=true"):
        stages.run(sharded, tmp_path / "b", workers=(idle := stages.InProcess()), **settings)
    assert not idle.ran

    calls.clear()
    stages.run(sharded, tmp_path / "b", overwrite=True, **settings)
    assert next(call for call in calls if call[1] != LEDGER) == ("delete", "model/config.json")
    expected = published(tmp_path / "b") | theirs
    assert checkpoints(bucket.objects("run")) == expected

    bucket.put("run/model/tokenizer.json", b"edited")
    with pytest.raises(SmoothError, match=r"tokenizer\.json, and ray-smooth has no record"):
        stages.run(sharded, tmp_path / "b", overwrite=True, **settings)
    bucket.client.delete_object(Bucket=bucket.name, Key="run/model/tokenizer.json")
    stages.run(sharded, tmp_path / "b", **settings)
    assert checkpoints(bucket.objects("run")) == expected


def test_a_download_is_retried_resumed_and_renewed(bucket, tmp_path, monkeypatch, calls):
    monkeypatch.setattr(download, "_PIECE_BYTES", 100)
    url, failures = bucket.put("d/a.jsonl", lines(RECORDS)), {}
    moto = DomainDispatcherApplication(create_backend_app)

    def flaky(request, respond):
        """Answers the reads of some pieces with an error, as a busy store does."""
        if not (statuses := failures.get(request.get("HTTP_RANGE"))):
            return moto(request, respond)
        body = f"<Error><Code>SlowDown</Code><Message>Wait, {KEY}</Message></Error>".encode()
        respond(statuses.pop(), [("Content-Length", str(len(body)))])
        return [body]

    monkeypatch.setattr(store, "_TRIES", 2)
    failures |= {"bytes=100-199": ["503 Busy"], "bytes=500-599": ["503 Busy"] * 2}
    with serving(flaky) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        with pytest.raises(SmoothError, match=r"Cannot read .*a.jsonl: AWS Error (SLOW|SERVICE)"):
            download.download_data(url, tmp_path)
        assert not any([*failures.values(), *tmp_path.rglob("a.jsonl")])

        calls.clear()
        assert Path(download.download_data(url, tmp_path)).read_text() == lines(RECORDS)
        assert min(call[2] for call in calls) == 500
        bucket.put("d/a.jsonl", lines(RECORDS[:2]))
        assert Path(download.download_data(url, tmp_path)).read_text() == lines(RECORDS[:2])

        for records in (RECORDS, RECORDS[:2]):  # the object changes while a part of it is there
            bucket.put("d/a.jsonl", lines(records))
            failures["bytes=500-599"] = ["503 Busy"] * 2
            with suppress(SmoothError):
                download.download_data(url, tmp_path / "other")
        assert not list((tmp_path / "other/.partial").iterdir())

        failures[None] = ["503 Busy"] * 2
        with pytest.raises(SmoothError, match=r"Cannot list .*Wait, \$AWS_ACCESS_KEY_ID"):
            Store(bucket.url).list()


@contextmanager
def serving(application):
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "sequences"), [("d", 6), ("d/", 6), ("d/*.jsonl", 2), ("d/**/b*", 4)]
)
def test_data_may_be_a_folder_or_a_glob(path, sequences, bucket, checkpoint, tmp_path):
    bucket.put("d/a.jsonl", lines(RECORDS[:2]))
    bucket.put("d/e/b.jsonl", lines(RECORDS[2:6]))
    settings = {"stage": "plan", "data.path": f"{bucket.url}/{path}"}
    assert f"in {sequences} sequences" in str(
        stages.run(checkpoint(), tmp_path / "o[1]", **settings)
    )


def test_a_plan_or_a_bad_setting_downloads_no_weights(bucket, checkpoint, tmp_path, calls):
    url = bucket.put_folder("m", checkpoint())
    found, expected = (str(stages.run(m, tmp_path, stage="plan")) for m in (url, checkpoint()))
    assert found == expected
    with pytest.raises(SmoothError, match="does not divide"):
        stages.run(url, tmp_path, engine="vllm", **{"engine.tensor_parallel_size": 3})
    assert max(call[3] for call in calls if call[1] == "model.safetensors") < 10_000


@pytest.mark.matrix
def test_a_sweep_downloads_once_and_uploads_each_run(bucket, checkpoint, main, in_process, calls):
    line = [f"model={bucket.put_folder('m', checkpoint())}", f"upload_to={bucket.url}/s"]
    main("-m", *line, "output_dir=s", "smooth.alpha=0.4,0.6", "engine=transformers", *command.SMALL)
    runs = {name.split("/")[0] for name in bucket.objects("s") if name.endswith("/config.json")}
    assert runs == {"smooth.alpha-0.4", "smooth.alpha-0.6"}
    assert (
        sum(call[:2] == ("read", "model.safetensors") and call[3] > 10_000 for call in calls) == 1
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model={url}/none", "holds no files"),
        ("data.path={url}/none.jsonl", "no such object"),
        ("data.path={url}/../a.jsonl", r"has \.\. in|Cannot find"),
        ("model=ftp://host/m", "URLs start with s3://"),
        ("upload_to=out", "is no URL"),
        (f"upload_to=s3://{KEY}:{SECRET}/x@b/run", "password or a query"),
        (f"model=s3://b/m?signature={SECRET}", "password or a query"),
        (f"-m evaluate.path=s3://{KEY}:{SECRET}@b/a,s3://b/c", "password or a query"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(
    setting, message, bucket, checkpoint, main, capsys
):
    words = setting.format(url=bucket.url).split()
    model = [] if setting.startswith("model") else [f"model={checkpoint()}"]
    error = main(*words, *model, "output_dir=o", "engine=transformers")
    assert re.search(message, error)
    assert SECRET not in error + capsys.readouterr().err


def test_an_upload_to_s3_queues_no_parts_in_memory(bucket):
    assert Store(bucket.url)._files.__reduce__()[1][0]["background_writes"] is False


def test_gcs_gives_up_on_a_request_after_a_minute():
    options = Store("gs://anonymous@bucket/run")._files.__reduce__()[1][0]
    assert options["retry_time_limit"] == timedelta(seconds=60)


@pytest.mark.parametrize(
    "url",
    ["abfs://box@account.dfs.core.windows.net/run", "abfs://account.blob.core.windows.net/box/run"],
)
def test_an_azure_path_starts_with_its_container(url):
    assert Store(url)._path("a") == "box/run/a"
