"""Two nodes of 8 fake GPUs each, on this machine."""

import logging
import os

import pytest
import ray
from ray.cluster_utils import Cluster

from ray_smooth import SmoothError, smooth
from ray_smooth.actors import preflight
from ray_smooth.actors.cluster import _loopback
from ray_smooth.actors.embedded import environment, private_environment
from ray_smooth.actors.placement import NoRoom
from ray_smooth.actors.replicas import replicas
from ray_smooth.settings.schema import compose
from tests import stages
from tests.command import assert_same_results, wait_until
from tests.faults import sabotage
from tests.marks import slow_matrix

pytestmark = pytest.mark.slow

SETTINGS = compose({"cluster.wait_seconds": 1}).cluster


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    tool = tmp_path_factory.mktemp("tools") / "nvidia-smi"
    tool.write_text("#!/bin/sh\nyes '81559, Fake H100' | head -8\n")
    tool.chmod(0o755)
    path = {"PATH": f"{tool.parent}:{os.environ['PATH']}"}
    with private_environment() as variables, environment(variables | path), _loopback():
        small = {"object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
        cluster = Cluster(
            initialize_head=True,
            head_node_args={"num_cpus": 0, "include_dashboard": False, **small},
        )
        try:
            for _ in range(2):
                cluster.add_node(num_cpus=1, num_gpus=8, **small)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.mark.parametrize(
    ("ranks", "fit", "spans"), [(2, 8, 1), *slow_matrix((4, 4, 1), (16, 1, 2))]
)
@pytest.mark.matrix
def test_each_rank_gets_a_node_and_a_device_of_its_own(ranks, fit, spans, nodes, caplog):
    groups = replicas(None, 100, ranks, SETTINGS.model_copy(update={"wait_seconds": 60}))
    assert len(groups) == fit
    try:
        with caplog.at_level(logging.INFO, "ray_smooth"):
            for group in groups[:2]:
                group.start(lambda: None)
        infos = [info for group in groups for info in group.infos]
        assert len({(info.node, info.gpu) for info in infos}) == len(infos) == min(2 * ranks, 16)
        for group in groups[:2]:
            homes = [info.node for info in group.infos]
            assert (len(set(homes)), homes) == (spans, sorted(homes))
            read = lambda _: dict(os.environ)  # noqa: E731
            for found in ray.get([actor.__ray_call__.remote(read) for actor in group.actors]):
                info, visible = group.infos[int(found["RANK"])], found["CUDA_VISIBLE_DEVICES"]
                assert visible.split(",")[int(found["LOCAL_RANK"])] == info.gpu
                line = f"rank {found['RANK']}: node {info.node[:8]} (127.0.0.1), GPU {info.gpu}"
                assert f"{group.label}, {line}" in caplog.messages
    finally:
        for group in groups:
            group.close()


def test_a_replica_that_cannot_fit_says_what_is_missing(nodes):
    wait_until(lambda: ray.available_resources().get("GPU") == 16)
    (group,) = replicas(None, 100, 32, SETTINGS)
    with pytest.raises(NoRoom, match=r"Missing: 16 GPU \(it needs 32, and 16 of 16 are free\)"):
        group.start(lambda: None)


def test_the_plan_asks_the_nodes_for_their_gpus(nodes, checkpoint, tmp_path):
    text = str(smooth(checkpoint(), tmp_path, settings={"stage": "plan", "engine": "vllm"}))
    assert "16 of them, the smallest Fake H100 with 85.5GB; calibration fits" in text


def test_preflight_names_the_nodes_that_lack_the_model_or_the_output(nodes, tmp_path):
    (tmp_path / "shard").write_bytes(b"1234")
    preflight.check_nodes({tmp_path / "shard": 4}, tmp_path, 60)
    with pytest.raises(SmoothError, match=r"(?s)failed on 2 of 2 nodes.*cannot read .*absent"):
        preflight.check_nodes({tmp_path / "absent": 4}, tmp_path, 60)
    assert "has 4 bytes" in preflight.problem_here({tmp_path / "shard": 5}, tmp_path / "mark")
    assert "is not the driver's" in preflight.problem_here({}, tmp_path / "mark")
    assert "cannot write" in preflight.problem_here({}, tmp_path / "absent/mark")
    assert [path.name for path in tmp_path.iterdir()] == ["shard"]


@pytest.mark.matrix
def test_a_node_lost_in_mid_run_changes_no_byte(nodes, checkpoint, tmp_path, monkeypatch):
    settings = stages.SMALL | {"data.samples": 28, "data.length": 512, "cluster.device": "cpu"}
    smooth(checkpoint(), tmp_path / "whole", settings=settings)
    lose = lambda: nodes.remove_node(next(iter(nodes.worker_nodes)), allow_graceful=False)  # noqa: E731
    sabotage(monkeypatch, {"calibrate chunk 3": lose})

    smooth(checkpoint(), tmp_path / "lost", settings=settings)

    assert len(nodes.worker_nodes) == 1
    assert_same_results(tmp_path / "lost", tmp_path / "whole")
