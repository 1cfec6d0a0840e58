"""What a planned run will need."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from ray_smooth.export.serving import serving
from ray_smooth.plan import sizes
from ray_smooth.report import estimate
from ray_smooth.report.account import serving_line, sglang_line
from ray_smooth.report.disk import disk, folders_of, free_room
from ray_smooth.report.fit import USUAL_GPU, fit_lines, rank_memory, serving_fit, worker_fit
from ray_smooth.run.job import Job
from ray_smooth.run.writing import without_writing, writer
from ray_smooth.utils.devices import CPU, memory_of
from ray_smooth.utils.gpus import Gpu
from ray_smooth.utils.progress import quantity, size

_USUAL_COUNT = 8  # of GPUs, to plan for where none is in sight


def as_planned(job: Job, gpus: Sequence[Gpu]) -> Job:
    """The job with the text that it will get, if its model is too large to write its own."""
    if (prompts := job.texts.prompts) and not writer(job, prompts, *_device(job, gpus)):
        return without_writing(job)
    return job


def _device(job: Job, gpus: Sequence[Gpu]) -> tuple[str, int]:
    """The workers' kind of device, and its memory."""
    if gpus or job.settings.cluster.device == "cuda":
        return "cuda", min(gpus, default=USUAL_GPU).memory
    return "cpu", memory_of(CPU)


def needs(job: Job, gpus: Sequence[Gpu] = ()) -> str:
    device = _device(job, gpus)[0]
    rows = [*_calibration(job, gpus, device)] if job.corpus else []
    if job.exports:
        found = serving(job.selection, job.layout.taps, job.config)
        rows += [("serving", serving_line(found)), ("", sglang_line(found["sglang"]))]
        rows += [("", serving_fit(job, found["tensor_parallel_sizes"], gpus))]
    rows += [("memory", _memory(job, gpus, device)), ("", worker_fit(job, gpus))]
    rows += [("disk", _disk(job, device)), *_time(job, gpus, device)]
    return "\n".join(["The run will need:", *(f"  {label:<13}{text}" for label, text in rows)])


def _calibration(job: Job, gpus: Sequence[Gpu], device: str) -> Iterator[tuple[str, str]]:
    corpus, gpu = job.corpus, min(gpus, default=USUAL_GPU)
    assert corpus
    yield (
        "calibration",
        f"{corpus.tokens:,} tokens in {corpus.sequences:,} sequences and "
        f"{quantity(len(corpus.chunks), 'chunks')}, at {len(job.plan.taps):,} taps",
    )
    if shares := [p.share for p in job.layout.projections if p.expert is not None]:
        yield (
            "experts",
            f"each will see about {round(corpus.tokens * min(shares)):,} of those tokens, and one "
            "that is seldom chosen far fewer",
        )
    engine = job.engine(*_device(job, gpus))
    engine = engine.on(torch.device(device))
    held = rank_memory(job, engine, device)
    cache = f", {size(held.cache)} of KV cache" if held.cache else ""
    whole = (
        f"{quantity(engine.ranks, 'devices')} for each replica, each with about "
        f"{size(held.weights)} of weights{cache} and {size(held.activations)} of activations"
    )
    how = "the workers take its layers in turn" if engine.stream else whole
    yield "engine", f"{engine.name} in {engine.dtype}: {how}"
    yield "GPUs", "; ".join(fit_lines(job, job.engine("cuda", gpu.memory), gpus))


def _memory(job: Job, gpus: Sequence[Gpu], device: str) -> str:
    memory = job.stage_memory(device, min(gpus, default=USUAL_GPU).memory).items()
    each = ", ".join(f"{size(n)} for each {who}" for who, n in memory if n)
    return (
        f"{each}, and in each up to {size(2 * job.held_memory)} of stored layers and "
        f"{size(sizes.LIBRARIES)} for its libraries"
    )


def _disk(job: Job, device: str) -> str:
    parts = disk(job, folders_of(job), device)
    total, free = sum(parts.values()), free_room(Path(job.settings.output_dir or ".").resolve())
    each = ", ".join(f"{size(n)} for {what}" for what, n in parts.items())
    verdict = "" if total <= free else "only "
    return f"{each}: {size(total)} in all, and {verdict}{size(free)} are free"


def _time(job: Job, gpus: Sequence[Gpu], device: str) -> Iterator[tuple[str, str]]:
    count = len(gpus) or job.settings.cluster.searchers or _USUAL_COUNT
    machines = [estimate.gpus(count, min(gpus, default=USUAL_GPU).memory)]
    if device == "cpu":
        machines.insert(0, estimate.cores(len(os.sched_getaffinity(0)), memory_of(CPU)))
    for machine in machines:
        seconds = estimate.stage_seconds(job, machine)
        each = ", ".join(f"{stage} {_roughly(own)}" for stage, own in seconds.items())
        label = "time" if machine is machines[0] else ""
        yield label, f"about {_roughly(sum(seconds.values()))} on {machine.name}: {each}"
        yield "", f"  assuming {machine.rates}"
    yield "", f"  and that storage moves {size(estimate.STORAGE)}/s in all"


def _roughly(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
