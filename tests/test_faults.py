"""Lost actors and a full disk, on real Ray. Each run must end in an undisturbed run's bytes."""

import json
import shutil
import signal
import time
from types import SimpleNamespace

import pytest
import ray

from ray_smooth import SmoothError, smooth
from ray_smooth.actors import waiting
from ray_smooth.run.output import Output
from tests import stages, tiny
from tests.command import assert_same_results, contents
from tests.faults import kill, repeated, sabotage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

ONE_WORKER = {"cluster.searchers": 1, "cluster.converters": 1}
SETTINGS = stages.SMALL | ONE_WORKER | {"data.samples": 20, "data.length": 400, "export": True}
SETTINGS |= {"quant.per_module": {"*.experts": "nvfp4"}}
SEARCH, CONVERT = "search, round model.layers.4 to 5", "convert, check model.layers.2"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = tiny.build("qwen3_moe", num_hidden_layers=6)
    return tiny.save(model, tmp_path_factory.mktemp("source"), max_shard_size="800KB")


@pytest.fixture(scope="module")
def undisturbed(source, cluster, tmp_path_factory):
    return smooth(source, tmp_path_factory.mktemp("undisturbed"), settings=SETTINGS).model.parent


def assert_nothing_is_left():
    groups = ray.util.placement_group_table().values()
    assert {group["state"] for group in groups} == {"REMOVED"}


def test_each_kind_of_actor_is_replaced_and_only_its_task_is_repeated(
    source, undisturbed, tmp_path, monkeypatch
):
    plan = {"calibrate chunk 2": kill("Collector"), "calibrate chunk 5": kill("Reducer")}
    plan |= {SEARCH: kill("Worker")}
    taken = sabotage(monkeypatch, plan)

    result = smooth(source, tmp_path, settings=SETTINGS)

    assert_same_results(tmp_path, undisturbed)
    assert result.summary["retries"] == 3
    # A new reducer also needs the chunks that came since the old one last saved its totals.
    unsaved = {f"calibrate chunk {number}" for number in (1, 3, 4)}
    assert set(repeated(taken)) - unsaved == set(plan)
    assert_nothing_is_left()


@pytest.mark.matrix
def test_a_hung_rank_times_out_and_a_failed_run_goes_on_where_it_stopped(
    source, undisturbed, tmp_path, monkeypatch
):
    strict = SETTINGS | {"cluster.retries": 0}

    def hang():
        fast = SimpleNamespace(monotonic=lambda: 300 * time.monotonic())  # 600 s in 2
        monkeypatch.setattr(waiting, "time", fast)
        kill("Collector", signal.SIGSTOP)()

    for task, strike, cause in [
        ("calibrate chunk 4", hang, "no progress within 600 s"),
        (SEARCH, kill("Worker"), "actor died"),
    ]:
        sabotage(monkeypatch, {task: strike})
        with pytest.raises(SmoothError, match=f"Gave up on {task} after 1 tries: .*{cause}"):
            smooth(source, tmp_path, settings=strict)
        monkeypatch.undo()
        assert_nothing_is_left()
        if strike is hang:  # as if the rank had been killed while it wrote its rows
            (tmp_path / ".unverified/calibrate/stats/rows/.tmpAbCdEf").touch()
    taken = sabotage(monkeypatch, {})

    smooth(source, tmp_path, settings=SETTINGS)

    assert [name for name in taken if name.startswith(("search", "calibrate"))] == [SEARCH]
    assert_same_results(tmp_path, undisturbed)


@pytest.mark.matrix
def test_a_full_disk_is_named_and_loses_no_finished_piece(
    source, undisturbed, tmp_path, monkeypatch
):
    shutil.copytree(
        undisturbed,
        tmp_path,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns("model", "quantized"),
    )
    index = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    last = "model.layers.5"
    file = index[f"{last}.self_attn.o_proj.weight"]
    assert not any(index[name] == file for name in index if ".layers.2." in name)
    shard = tmp_path / ".unverified/convert/model" / file

    def fill():
        shard.rename(tmp_path / "aside")
        shard.symlink_to("/dev/full")

    sabotage(monkeypatch, {"convert, check model.layers.0": fill})
    with pytest.raises(SmoothError, match=r"The disk is full.*finished work is saved"):
        smooth(source, tmp_path, settings=SETTINGS)
    assert not list(tmp_path.rglob("config.json"))
    (tmp_path / "aside").replace(shard)
    monkeypatch.undo()
    taken = sabotage(monkeypatch, {})

    smooth(source, tmp_path, settings=SETTINGS)

    assert CONVERT not in taken
    assert f"convert, check {last}" in taken
    assert_same_results(tmp_path, undisturbed)


def test_a_disk_without_room_is_refused_before_any_work(source, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 10**6}))
    with pytest.raises(SmoothError, match=r"will write about [\d.]+MB .* has 1.00MB free"):
        smooth(source, tmp_path, settings=SETTINGS)


def test_a_replacement_that_is_cut_short_restores_the_earlier_model(source, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path, dirs_exist_ok=True)
    output, before = Output(tmp_path, source), contents(tmp_path)
    with pytest.raises(FileNotFoundError):
        output.model.publish(tmp_path / "vanished", {"inputs": {}})
    assert not output.model.folder.exists()
    with output.locked():
        assert contents(tmp_path) == before
