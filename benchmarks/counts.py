"""Counts the whole job's work at large models' real shapes, and turns it into minutes on GPUs."""

import argparse
import json
import logging
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import transformers

from benchmarks.counting import Counted, CountingWorkers, Tally, hollow_storage
from benchmarks.hollow import write_hollow
from benchmarks.large_plans import FP8, KIMI, tensors
from ray_smooth.report import estimate
from ray_smooth.report.estimate import H100, Work
from ray_smooth.report.fit import USUAL_GPU, gpu_memory
from ray_smooth.utils.progress import size
from tests import stages

GPUS = 8
LLAMA = {"hidden_size": 16384, "intermediate_size": 53248, "vocab_size": 128_256}
LLAMA |= {"num_attention_heads": 128, "num_key_value_heads": 8, "num_hidden_layers": 126}
K2 = {key: value for key, value in KIMI.items() if key != "model_type"}
# The model's type, what it changes in transformers' defaults, its storage and its scheme.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None, str]] = {
    "DeepSeek-V3": ("deepseek_v3", {}, FP8, "nvfp4_experts"),
    "Kimi-K2": ("deepseek_v3", K2, FP8, "nvfp4_experts"),
    "Llama-405B": ("llama", LLAMA, None, "nvfp4"),
}
SETTINGS = {"write_model": False, "export": True, "quant.rounding": "auto", "engine.stream": True}
SETTINGS |= {"data.samples": 128, "data.length": 512, "calibrate.rows": None}
SETTINGS |= {"calibrate.gradients": None}
SETTINGS |= {"evaluate.samples": 16, "evaluate.max_kl": None, "evaluate.require_gain": False}


def hollow_model(folder: Path, name: str, **changes: Any) -> Any:
    kind, own, quantization, _ = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, dtype="bfloat16", **own | changes)
    headers = list(tensors(config, quantization))
    if quantization:
        config.quantization_config = quantization
    config.save_pretrained(folder)
    write_hollow(folder, headers)
    return config


def count(name: str, scratch: Path, settings: dict[str, Any]) -> list[Counted]:
    """Runs three layers. A mixture's first is dense, and the second stands for most others."""
    config = hollow_model(scratch / "whole", name)
    dense = getattr(config, "first_k_dense_replace", 1)
    changes = {"first_k_dense_replace": 1} if hasattr(config, "n_routed_experts") else {}
    hollow_model(scratch / "source", name, num_hidden_layers=3, **changes)
    tally = Tally()
    with hollow_storage(tally):
        stages.by_default(
            scratch / "source", scratch / "out", workers=CountingWorkers(tally), **settings
        )
    repeats = {"model.layers.0": dense, "model.layers.1": config.num_hidden_layers - dense - 1}
    repeats |= {"model.layers.2": 1} | {f"{name}, back": times for name, times in repeats.items()}
    sizes = [_size(scratch / folder) for folder in ("whole", "source")]
    print(f"  read {tally.read['source'] / sizes[1]:.2f} times, for its three layers and its ends")
    export = tally.read["quantized"]
    steps = []
    for step in tally.steps:
        times: float = repeats.get(step.place, 1)
        if step.place.startswith("verify"):  # its one file stands for the whole export
            times = _exported(tally.steps, repeats) / export
        steps.append(Counted(step.stage, step.place, step.lane, step.work * times, step.peak))
    return steps


def _size(folder: Path) -> int:
    return (folder / "model.safetensors").stat().st_size


def _exported(steps: Sequence[Counted], repeats: dict[str, int]) -> float:
    """A layer's step only writes, since it is held already. Other tensors are read and written."""
    own = [s for s in steps if s.stage == "convert" and not (s.lane or "verify" in s.place)]
    return sum(s.work.storage * repeats.get(s.place, 0.5) for s in own)


def minutes(steps: Sequence[Counted]) -> float:
    """With no overlap. The GPUs share the computing, but a lane goes from layer to layer."""
    work, lanes = sum((step.work for step in steps), Work()), defaultdict(Work)
    for step in steps:
        if step.lane:
            lanes[step.stage, step.lane] += step.work
    computing = max([H100.computing(work) / GPUS, *map(H100.computing, lanes.values())])
    return (work.storage / estimate.STORAGE + computing) / 60


def report(name: str, scratch: Path) -> None:
    data = scratch / "ids.jsonl"
    data.write_text("".join(json.dumps([n] * 512) + "\n" for n in range(160)))
    settings = SETTINGS | {"quant": MODELS[name][3], "data.path": data}
    steps, job = count(name, scratch, settings), stages.plan(scratch / "whole", **settings)
    planned, total = estimate.stage_seconds(job, estimate.gpus(GPUS, USUAL_GPU.memory)), 0.0
    for stage in dict.fromkeys(step.stage for step in steps):
        own = [step for step in steps if step.stage == stage]
        work, total = sum((step.work for step in own), Work()), total + minutes(own)
        print(
            f"  {stage:<10} {size(work.storage)} of storage, {size(work.copied)} copied, "
            f"{size(work.traffic)} of traffic, {work.launches / 1e6:.1f} M launches, "
            f"{work.narrow_flops / 1e15:.1f} + {work.wide_flops / 1e15:.1f} PFLOP, "
            f"peak {size(max(step.peak for step in own))}: {minutes(own):.1f} min, "
            f"planned {planned[stage] / 60:.1f}"
        )
    print(
        f"  {total:.0f} min counted and {planned['the rest'] / 60:.0f} for starting and Python, "
        f"against {sum(planned.values()) / 60:.0f} planned. The plan's peak is "
        f"{size(gpu_memory(job))}.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    logging.disable(logging.WARNING)
    for name in parser.parse_args().models:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            report(name, Path(scratch))


if __name__ == "__main__":
    main()
