"""What the speed benchmarks share."""

import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

import ray
import torch

from ray_smooth.checkpoint.source import find_source
from ray_smooth.run.job import Job
from ray_smooth.run.prepare import prepare
from ray_smooth.settings.schema import compose

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


SMOOTHING_ALONE = {"data.generate": False, "export": False, "quant.rounding": "nearest"}


def planned(model: str | Path, **settings: Any) -> Job:
    source = find_source(str(model))
    source.fetch_weights()
    return prepare(
        compose(
            {"data.generate": False, "evaluate.samples": 0, "quant.rounding": "gptq_4bit"}
            | settings
        ),
        source,
    )


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def side_by_side(works: Mapping[str, Callable[[], object]], rounds: int) -> list[float]:
    """Each one's median time. They take turns, so that a noisy machine slows them alike."""
    times = [[timed(work) for work in works.values()] for _ in range(rounds)]
    medians = [median(column) for column in zip(*times, strict=True)]
    for name, seconds in zip(works, medians, strict=True):
        print(f"{name}: {seconds:.3f} s ({seconds / medians[0]:.2f}x)", flush=True)
    return medians


def peak_memory(pid: int) -> int:
    """The most bytes that a process has held, by the kernel's own count."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def peak_actor_memory() -> int:
    """The most bytes that any living actor on this machine has held."""
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return max(peak_memory(actor["Pid"]) for actor in actors)
