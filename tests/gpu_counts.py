"""The checks of test_gpu_counts.py. They run in a process that has the pretend GPU."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import counts
from benchmarks.counting import CountingWorkers, Tally, hollow_storage
from ray_smooth.checkpoint.encodings import Encoding
from ray_smooth.gate import probe
from ray_smooth.numbers.formats import FORMATS
from ray_smooth.report import estimate
from ray_smooth.report.fit import USUAL_GPU, gpu_memory
from ray_smooth.rounding import gptq
from ray_smooth.rounding.damping import hessian
from ray_smooth.smoothing.problem import Rows
from ray_smooth.stages.walker import Walker
from ray_smooth.stats.rows import MappedFiles
from ray_smooth.utils.keeping import keep
from tests import stages, tiny
from tests.pretend_gpu import GPU, counting
from tests.test_scale import SETTINGS, as_if_large, count_reads, mixture, stored


def the_pretend_gpu_refuses_tensors_of_the_host(_):
    with counting() as counted:
        x = torch.ones(4, 8).to(GPU)
        assert (x @ x.T).cpu().tolist() == [[8] * 4] * 4
    assert (counted.up, counted.down, counted.flops[4]) == (128, 64, 256)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(8)


def gptq_takes_17_launches_a_column_for_any_stack(_):
    def launches(stack, name):
        w, x = (torch.randn(stack, rows, 256).to(GPU) for rows in (8, 32))
        factors = gptq.Factors.of(*hessian(Rows(x, x.new_ones(stack, 32)), x.square().mean(1)))
        grid = FORMATS[name].plain_grid(w, None)
        with counting() as counted:
            gptq.compensate(w, grid, factors, FORMATS[name])
        return counted.launches / 256

    for name in ("nvfp4", "int8"):
        assert 5 < launches(1, name) == launches(32, name) <= 17


def size(value):
    return sum(x.nbytes for x in tree_leaves(value) if isinstance(x, torch.Tensor))


def weights_go_up_as_stored_and_only_results_come_down(folder, count=8, samples=2):
    source, out = mixture(folder, count, layers=2), folder / "out"
    text = {"data.samples": samples, "evaluate.samples": samples, "calibrate.expert_rows": 8}
    text |= {"data.length": 16, "evaluate.length": 16, "quant.rounding": "gptq_4bit"}
    decoded, other = Counter(), Counter()
    decode, advance, read_rows = Encoding.decode, Walker.advance, MappedFiles.finite

    def counted_decode(encoding, tensors):
        decoded[tensors["weight"].device.type] += tensors["weight"].nbytes
        return decode(encoding, tensors)

    def counted_advance(walker, lane, state):
        other["states in"] += size(state)
        other["states out"] += size(state := advance(walker, lane, state))
        return state

    def counted_rows(*args):
        other["rows"] += (found := read_rows(*args)).nbytes
        return found

    def counted_keep(path, value):
        other["kept"] += size(value)
        keep(path, value)

    def counted_probe(model, *args):
        other["probes"] += 2 * 4 * probe.TOKENS * model.config.hidden_size
        return probe.run_layer(model, *args)

    with as_if_large() as patch, counting() as counted:
        patch.setattr(Encoding, "decode", counted_decode)
        patch.setattr(Walker, "advance", counted_advance)
        patch.setattr(MappedFiles, "finite", counted_rows)
        patch.setattr("ray_smooth.gradients.layerwise.keep", counted_keep)
        patch.setattr("ray_smooth.gate.groups.run_layer", counted_probe)
        read, workers = count_reads(patch), stages.InProcess(2, GPU)
        found = stages.by_default(source, out, workers=workers, **SETTINGS | text)

    assert set(decoded) == {GPU.type}
    # A layer with groups of experts takes its states twice. The rest is statistics and scales.
    up = read.total() - read["quantized"] + other["rows"] + other["probes"] + 2 * other["states in"]
    up += 2 * other["kept"]
    assert read["fp8"] < counted.up < 1.05 * up, (counted, read, other)
    results = sum(stored(out / name) for name in ("levels", "quantized", "stats/rows"))
    results += stored(out / "stats/gradients")
    assert results < counted.down < 1.05 * (results + other["states out"] + other["kept"]), (
        counted,
        results,
        other,
    )
    expected = stages.by_default(source, folder / "cpu", **SETTINGS | text, **BFLOAT16)
    kl, expected_kl = (one.summary["quality"]["smoothed"]["kl"] for one in (found, expected))
    assert kl == pytest.approx(expected_kl, rel=0.25)


BFLOAT16 = {"engine.dtype": "bfloat16"}  # as a GPU calibrates


def the_same_holds_with_twice_the_experts_and_the_text(folder):
    weights_go_up_as_stored_and_only_results_come_down(folder, count=16, samples=5)


def counted_job(folder, name, samples, **changes):
    counts.hollow_model(folder / "source", name, num_hidden_layers=2, **changes)
    data = folder / "ids.jsonl"
    data.write_text("".join(json.dumps([n] * 512) + "\n" for n in range(samples + 1)))
    settings = counts.SETTINGS | {"quant": counts.MODELS[name][3], "data.path": data}
    settings |= {"data.samples": samples, "evaluate.samples": 1}
    with hollow_storage(tally := Tally()):
        workers = CountingWorkers(tally)
        stages.by_default(folder / "source", folder / "out", workers=workers, **settings)
    return stages.plan(folder / "source", **settings), tally.steps


def the_plan_gives_a_workers_peak_and_its_time(folder, experts=8, samples=2):
    """At DeepSeek's widths."""
    shape = {"n_routed_experts": experts, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    job, steps = counted_job(folder, "DeepSeek-V3", samples, **shape)

    largest = max(steps, key=lambda step: step.peak)
    assert 0.5 < largest.peak / gpu_memory(job) <= 1, (largest, job.stage_memory("cuda", 80e9))
    work = sum((step.work for step in steps), estimate.Work())
    planned = estimate.stage_seconds(job, estimate.gpus(1, USUAL_GPU.memory))
    counted = work.storage / estimate.STORAGE + estimate.H100.computing(work)
    assert 0.5 < (sum(planned.values()) - planned["the rest"]) / counted < 2


def the_plan_holds_for_experts_in_groups(folder):
    the_plan_gives_a_workers_peak_and_its_time(folder, experts=128, samples=4)


def other_jobs_run_on_a_gpu(folder):
    """Each gives the figures that a CPU does."""
    small = {"data.samples": 4, "evaluate.samples": 2, "evaluate.length": 32, "export": True}
    small["calibrate.gradients"] = None
    cases = [
        ("qwen3_moe", {"rotate": True, "quant": "w4a16", "quant.group_size": 32}),
        ("llama", {"quant": "fp8_static", "quant.kv_cache": "fp8"}),
        ("granitemoe", {"quant": "int8_dynamic", "engine.stream": True}),
        *((name, {"quant": "fp8_dynamic"}) for name in ("qwen3_5", "gemma4", "llama4")),
    ]
    for name, settings in cases:
        source, figures = tiny.save(tiny.build(name), folder / name / "source"), []
        for device in (GPU, torch.device("cpu")):
            out, workers = folder / name / device.type, stages.InProcess(2, device)
            result = stages.run(source, out, workers=workers, **small | settings)
            figures.append(result.summary["quality"]["smoothed"]["kl"])
        assert figures[0] == pytest.approx(figures[1], rel=0.25), name


if __name__ == "__main__":
    for check in sys.argv[2:]:
        (own := Path(sys.argv[1], check)).mkdir()
        globals()[check](own)
