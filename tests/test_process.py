"""What a process imports, and that only our own tune the garbage collector and the allocator."""

import ctypes
import gc
import sys
from unittest.mock import Mock

import pytest
import ray

from ray_smooth import smooth_module
from ray_smooth.actors.worker import Worker
from ray_smooth.utils import process
from tests import command, stages, tiny


def test_garbage_made_during_a_pause_is_still_collected():
    gc.collect()
    with process.gc_paused():
        paused, cycle = not gc.isenabled(), []
        cycle.append(cycle)
        del cycle
    assert paused
    assert gc.isenabled()
    assert gc.collect() >= 1


def test_the_slowest_imports_wait_until_a_model_needs_them():
    code = "import sys, ray_smooth.pipeline; print(*sys.modules)"
    loaded = set(command.succeed("-c", code, command=[sys.executable]).stdout.split())
    assert "transformers" in loaded
    assert not loaded & {"torch._dynamo", "transformers.modeling_utils", "matplotlib", "vllm"}


@pytest.mark.parametrize("tuned", [False, True])
def test_only_a_process_that_keeps_freed_memory_returns_it(tuned, monkeypatch):
    libc = Mock()
    monkeypatch.setattr(process.ctypes, "CDLL", lambda _: libc)
    monkeypatch.setattr(process, "_keeps_freed_memory", False)
    if tuned:
        process.keep_freed_memory()
    process.return_freed_memory()
    assert libc.malloc_trim.called == tuned


@pytest.mark.slow
@pytest.mark.matrix
def test_the_threads_of_a_worker_share_one_heap(cluster, tmp_path):
    def describe_heaps(path, device):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        file = ctypes.c_void_p(libc.fopen(bytes(path), b"w"))
        libc.malloc_info(0, file)
        libc.fclose(file)
        return path.read_text()

    worker = Worker.options(num_cpus=1).remote("worker", 1, "cpu")
    heaps = ray.get(worker.call.remote(describe_heaps, tmp_path / "heaps.xml"))
    assert heaps.count("<heap nr=") == 1


def test_a_users_program_keeps_its_own_settings(checkpoint, tmp_path, monkeypatch):
    model = checkpoint()
    for name in ("disable", "freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_: pytest.fail("The collector was tuned"))
    monkeypatch.setattr(process, "ctypes", None)  # through which the allocator is tuned

    assert stages.run(model, tmp_path, **{"evaluate.samples": 1}).model
    assert smooth_module(tiny.build("llama"), [tiny.token_ids()])
