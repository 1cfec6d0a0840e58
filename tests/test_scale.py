"""What lets a large mixture finish: few reads of it, any number of workers, and resuming."""

import math
import time
from collections import Counter
from contextlib import contextmanager
from threading import get_ident

import pytest
import torch
from ray.exceptions import ObjectLostError, RayTaskError
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from ray_smooth import SmoothError, load_stats, smooth
from ray_smooth.actors import waiting
from ray_smooth.actors.workers import RayWorkers
from ray_smooth.checkpoint import holding, shards
from ray_smooth.gate import written
from ray_smooth.gate.groups import GatedLayer
from ray_smooth.plan import experts, sizes
from ray_smooth.rounding import gptq
from ray_smooth.settings.schema import compose
from ray_smooth.stages import trials, walking
from ray_smooth.stages.tasks import Pool, Task
from ray_smooth.utils import files
from ray_smooth.utils.patching import watched
from ray_smooth.utils.pulse import step_done
from tests import stages, tiny
from tests.command import assert_same_results, contents, wait_until
from tests.device import DEVICE
from tests.faults import kill, sabotage
from tests.marks import slow_matrix
from tests.test_quantized_sources import in_fp8

SETTINGS = {"quant": "nvfp4_experts", "write_model": False, "engine.stream": True}
SETTINGS |= {"data.samples": 12, "data.length": 128, "calibrate.rows": 256}
SETTINGS |= {"evaluate.samples": 2, "evaluate.length": 128}
WALKS = ["calibrate, weigh", "search, round", "evaluate, convert, check"]


def mixture(folder, count=8, layers=4):
    model = tiny.build("deepseek_v3", num_hidden_layers=layers, n_routed_experts=count, n_group=2)
    return in_fp8(tiny.save(model.bfloat16(), folder / "plain"), folder / "fp8")[0]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return mixture(tmp_path_factory.mktemp("source"))


@contextmanager
def as_if_large():
    """Each layer is a task, its experts come in groups, and each parcel of text is one chunk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "WHOLE_ELEMENTS", 0)
        patch.setattr(experts, "GROUP_ELEMENTS", 1 << 16)
        patch.setattr(experts, "ROOMY_GROUPS", 1)
        patch.setattr(sizes, "PARCEL_TOKENS", 1)
        patch.setattr("ray_smooth.smoothing.batches._SHARD_LAYERS", 1)
        yield patch


def count_reads(patch, as_if_files_were_large=True):
    """The bytes that come from each folder."""
    read, read_entry, blocks, digest = (
        Counter(),
        shards.read_entry,
        written._blocks,
        files.file_digest,
    )

    def counted_entry(folder, *args):
        data = read_entry(folder, *args)
        read[folder.name] += len(data)
        return data

    def counted_blocks(file, size):
        read[file.name.split("/")[-2]] += size
        return blocks(file, size)

    def counted_digest(path):
        read[path.parent.name] += path.stat().st_size * (path.suffix == ".safetensors")
        return digest(path)

    for module in (shards, holding):
        patch.setattr(module, "read_entry", counted_entry)
    patch.setattr(written, "_blocks", counted_blocks)
    patch.setattr(files, "file_digest", counted_digest)
    if (
        as_if_files_were_large
    ):  # whose fixed sizes are nothing beside a large model, and all of a tiny one
        patch.setattr(files, "_TRUSTED_BYTES", 0)
        patch.setattr(shards, "_SAMPLED_TENSORS", 1)
        patch.setattr(shards.Shards, "sample_digest", lambda _: "")
    return read


def stored(folder):
    return shards.Shards.of_files(folder, [p.name for p in folder.glob("*.safetensors")]).size()


@pytest.mark.parametrize(
    ("count", "workers", "text"),
    [(8, 1, {}), *slow_matrix((16, 2, {"data.samples": 24, "evaluate.samples": 12}))],
    ids=["plain", "doubled"],
)
def test_the_source_is_read_under_four_times_and_each_result_once(count, workers, text, tmp_path):
    source, out = mixture(tmp_path, count), tmp_path / "out"
    with as_if_large() as patch:
        read = count_reads(patch)
        stages.by_default(source, out, workers=stages.InProcess(workers), **SETTINGS | text)

    assert 2.5 < read["fp8"] / stored(source) < 4
    assert read["quantized"] == stored(out / "quantized")
    assert read["levels"] == stored(out / "levels")


@pytest.fixture(scope="module")
def undisturbed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with as_if_large():
        stages.by_default(source, folder, **SETTINGS)
    return folder


def test_a_job_that_is_killed_in_each_walk_goes_on_at_that_layer(source, undisturbed, tmp_path):
    ran = Counter()
    with as_if_large():
        for count, walk in enumerate(WALKS, 1):
            workers = stages.Killed(f"{walk} model.layers.2", count=count)
            with pytest.raises(KeyboardInterrupt):
                stages.by_default(source, tmp_path, workers=workers, **SETTINGS)
            ran.update(workers.ran)
        stages.by_default(source, tmp_path, workers=(last := stages.InProcess(2)), **SETTINGS)

    assert set((ran + Counter(last.ran)).values()) == {1}
    assert last.ran[0] == "evaluate model.layers.2"
    assert_same_results(tmp_path, undisturbed)


@pytest.mark.parametrize(("damaged", "first"), [(False, 2), (True, 0)])
def test_a_walk_goes_on_from_its_last_whole_states(damaged, first, source, undisturbed, tmp_path):
    settings, again = SETTINGS | {"stage": "calibrate"}, stages.InProcess()
    with as_if_large() as patch:
        patch.setattr("ray_smooth.stages.calibrate.saves_every", lambda *_: 2)
        workers = stages.Killed(f"{WALKS[0]} model.layers.3")
        with pytest.raises(KeyboardInterrupt):
            stages.by_default(source, tmp_path, workers=workers, **settings)
        if damaged:
            largest = max((tmp_path / ".unverified/calibrate").glob("kept-*"), key=_size)
            data = bytearray(largest.read_bytes())
            data[len(data) // 2] ^= 1
            largest.write_bytes(data)
        stages.by_default(source, tmp_path, workers=again, **settings)

    assert again.ran[0] == f"calibrate model.layers.{first}"
    assert contents(tmp_path / "stats") == contents(undisturbed / "stats")


def _size(path):
    return path.stat().st_size


def test_states_are_saved_at_each_layer_unless_they_outweigh_it():
    assert walking.saves_every(1e9, layer_bytes=11e9) == 1
    assert walking.saves_every(6e9, layer_bytes=11e9) == 3
    assert walking.saves_every(1e12, layer_bytes=11e9) == 8


def test_levels_are_rounded_again_if_the_scales_of_their_layer_have_changed(source, tmp_path):
    settings, again = SETTINGS | {"stage": "round"}, stages.InProcess()
    with as_if_large():
        stages.by_default(source, tmp_path, **settings | {"stage": "search"})
        with pytest.raises(KeyboardInterrupt):
            stages.by_default(
                source, tmp_path, workers=stages.Killed("round model.layers.3"), **settings
            )
        scales = stages.load_file(tmp_path / "scales.safetensors")
        scales[next(site for site in scales if site.startswith("model.layers.1."))] *= 2
        stages.save_scales(scales, tmp_path)
        stages.by_default(source, tmp_path, workers=again, **settings)

    assert again.ran == ["round model.layers.1", "round model.layers.3"]


def test_groups_of_experts_give_the_statistics_of_the_whole_model(source, tmp_path):
    """In float32, where the order of a sum sends no token to another expert."""
    settings = SETTINGS | {"stage": "calibrate", "engine.dtype": "float32"}
    stages.by_default(source, tmp_path / "whole", **settings | {"engine.stream": False})
    with as_if_large():
        stages.by_default(source, tmp_path / "streamed", **settings)
    whole, streamed = load_stats(tmp_path / "whole"), load_stats(tmp_path / "streamed")

    assert list(whole) == list(streamed)
    for name, tap in whole.items():
        assert streamed[name].tokens == tap.tokens
        assert streamed[name].mean_square == pytest.approx(tap.mean_square, rel=1e-3)


def test_a_model_that_no_device_holds_is_streamed_by_default(checkpoint):
    job = stages.plan(checkpoint(), engine="auto")
    roomy, tight = (job.engine("cpu", memory) for memory in (1e9, 1e6))
    assert (roomy.name, roomy.stream) == ("vllm", None)
    assert (tight.name, tight.stream) == ("transformers", True)


def test_the_next_layer_is_read_while_the_caller_computes(source, monkeypatch):
    job, readers, read_entry = stages.plan(source), [], shards.read_entry
    first, second = (job.layered.weights[f"model.layers.{n}"].shards for n in (1, 2))
    monkeypatch.setattr(
        holding, "read_entry", lambda *args: readers.append(get_ident()) or read_entry(*args)
    )
    holder = holding.Holder(DEVICE)
    holder.hold([first])
    count = len(readers)

    holder.read_ahead([second])
    wait_until(lambda: len(readers) == 2 * count)

    assert len(holder.hold([second])) == count == readers.count(get_ident())


@pytest.mark.matrix
def test_a_layer_that_is_too_large_to_hold_gives_the_same_bytes(source, undisturbed, tmp_path):
    with as_if_large() as patch:
        patch.setattr(holding, "memory_of", lambda _: 1000)
        read = count_reads(patch, as_if_files_were_large=False)
        stages.by_default(source, tmp_path, **SETTINGS)
    assert read["fp8"] > 6 * stored(source)
    assert_same_results(tmp_path, undisturbed)


def test_the_gate_runs_what_the_experts_share_once(source, monkeypatch):
    def products(group):
        monkeypatch.setattr(experts, "GROUP_ELEMENTS", group)
        layer, seen = job.layout.layers[1], Counter()
        gated = GatedLayer(layer, job.weights.on(DEVICE), job.weights.layer(layer.name))
        with monkeypatch.context() as patch:
            for kind in (DeepseekV3TopkRouter, torch.nn.Linear):
                count = watched(kind.forward, lambda module, *_: seen.update([type(module)]))
                patch.setattr(kind, "forward", count)
            outputs = gated.run(lambda _, stored: stored, torch.float32)
        assert {f"experts.{n}" for n in range(8)} <= outputs.keys()
        return seen[DeepseekV3TopkRouter], seen[torch.nn.Linear]

    job = stages.plan(source)
    assert (products(1 << 30), products(1)) == ((1, 8), (4, 8))


def test_only_a_gpu_with_room_takes_many_experts_at_once():
    kinds = [("cuda", 80e9), ("cuda", 24e9), ("cuda", math.inf), ("cpu", 1e12)]
    assert [sizes.is_roomy(*kind) for kind in kinds] == [True, False, False, False]


def test_a_stage_that_walks_alone_passes_its_notes_on(checkpoint, tmp_path):
    settings = {"quant": "nvfp4", "calibrate.expert_rows": 0}
    stages.run(checkpoint("mixtral"), tmp_path, stage="search", **settings)
    notes = stages.run(checkpoint("mixtral"), tmp_path, stage="round", **settings).summary["notes"]
    assert sum("GPTQ needs sampled rows" in one for one in notes) == 1


def test_states_that_went_with_a_node_count_as_a_lost_worker(monkeypatch):
    def get(_):
        raise RayTaskError("step", "", ObjectLostError("00", None, ""))

    monkeypatch.setattr("ray.get", get)
    with pytest.raises(waiting.ActorLost):
        waiting._result(None, has_peers=False)


def test_a_layers_experts_share_one_factorization(source, tmp_path, monkeypatch):
    stacks, factors = [], gptq.Factors.of
    monkeypatch.setattr(
        gptq.Factors,
        "of",
        lambda rows, energy, *group: stacks.append(energy.shape) or factors(rows, energy, *group),
    )
    monkeypatch.setattr(sizes, "ROUNDED_ELEMENTS", 4 * 3 * 64 * 128)

    stages.run(source, tmp_path, **SETTINGS, stage="round")  # with GPTQ only for the experts

    # Each of three layers has one input of gate and up, and two stacks of four inputs of down.
    assert Counter(stacks) == {(1, 128): 3, (4, 64): 6}


@pytest.mark.matrix
def test_trials_that_share_a_walk_raise_the_same_modules(checkpoint, tmp_path, monkeypatch):
    text = tmp_path / "ids.jsonl"
    text.write_text("".join(f"{ids}\n" for ids in tiny.token_ids(shape=(32, 32)).tolist()))
    tmp_path /= "out"
    settings = {"quant": "w4a16", "quant.group_size": 32, "export": True, "write_model": False}
    settings |= {"evaluate.samples": 2, "evaluate.length": 64, "evaluate.path": text}
    loss = stages.run(checkpoint(), tmp_path, **settings).summary["quality"]["smoothed"]["kl"]
    settings |= {"quant.target_kl": loss / 2, "overwrite": True}
    found, walks = [], []
    for halvings in (1, 3):
        monkeypatch.setitem(trials.HALVINGS, DEVICE.type, halvings)
        (tmp_path / "target.json").unlink(missing_ok=True)
        stages.run(checkpoint(), tmp_path, workers=(workers := stages.InProcess()), **settings)
        found.append((tmp_path / "target.json").read_text())
        walks.append(workers.ran.count("target model.layers.0"))

    assert found[0] == found[1]
    assert walks[1] < walks[0]


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
@pytest.mark.matrix
def test_any_number_of_real_workers_gives_the_same_bytes_even_if_one_is_lost(
    source, tmp_path, monkeypatch
):
    def run(count):
        workers = dict.fromkeys(
            ("engine.replicas", "cluster.searchers", "cluster.converters"), count
        )
        return smooth(source, tmp_path / str(count), settings=SETTINGS | workers)

    run(1)
    run(3)
    plan = {f"{WALKS[0]} model.layers.2": kill("Worker", count=9)}
    taken = sabotage(monkeypatch, plan | {f"{WALKS[2]} model.layers.1": kill("Worker")})

    assert run(2).summary["retries"] == 2
    assert (
        taken.count(f"{WALKS[0]} model.layers.1") == taken.count(f"{WALKS[2]} model.layers.0") == 1
    )
    for count in "23":
        assert_same_results(tmp_path / count, tmp_path / "1")


def work(steps, pause, device):
    for _ in range(steps):
        time.sleep(pause)
        step_done()
    return "done"


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_task_times_out_when_it_stops_getting_on_and_not_when_it_is_long():
    def run(steps, pause, timeout):
        options = {"cluster.timeout_seconds": timeout, "cluster.retries": 0}
        workers.begin("test", compose(options).cluster)
        found, task = [], Task("work", work, (steps, pause))
        workers.run([task], Pool(1, 1, 0), lambda _, result: found.append(result))
        return found

    with RayWorkers() as workers:
        run(0, 0, timeout=600)  # which starts the worker
        assert run(80, 0.1, timeout=4) == ["done"]
        with pytest.raises(SmoothError, match="no progress within 4 s"):
            run(1, 600, timeout=4)
