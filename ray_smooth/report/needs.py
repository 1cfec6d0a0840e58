"""What a planned run will need."""

import math
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from ray_smooth.errors import SmoothError
from ray_smooth.export.serving import serving
from ray_smooth.export.size import stored_bytes
from ray_smooth.plan import sizes
from ray_smooth.report.account import serving_line
from ray_smooth.report.fit import fit_lines, rank_memory
from ray_smooth.run.job import Job
from ray_smooth.stats.recorder import FIRST_ROWS
from ray_smooth.utils.gpus import Gpu
from ray_smooth.utils.progress import size

_VECTOR_BYTES = 6 * 4 + 32  # of a channel, in the statistics and in the reducer's saved totals


def needs(job: Job, gpus: Sequence[Gpu] = ()) -> str:
    plan, settings = job.plan, job.settings
    device = "cuda" if gpus or settings.cluster.device == "cuda" else "cpu"
    lines = ["The run will need:"]
    if job.corpus:
        engine, corpus = job.engine(device).on(torch.device(device)), job.corpus
        held = rank_memory(job, engine, device)
        cache = f", {size(held.cache)} of KV cache" if held.cache else ""
        lines += [
            f"  calibration  {corpus.tokens:,} tokens in {corpus.sequences:,} sequences and "
            f"{len(corpus.chunks)} chunks, at {len(plan.taps):,} taps",
            f"  engine       {engine.name} in {engine.dtype}: {engine.ranks} devices for each "
            f"replica, each with about {size(held.weights)} of weights{cache} and "
            f"{size(held.activations)} of activations",
            f"  GPUs         {'; '.join(fit_lines(job, job.engine('cuda'), gpus))}",
        ]
    if job.exports:
        lines.append(f"  serving      {serving_line(serving(job.selection, job.layout.taps))}")
    memory = {
        "searcher": sizes.searcher_memory(plan, job.shapes, device),
        "rounder": job.rounder_memory,
        "converter": sizes.converter_memory(plan, job.shapes),
        "evaluator": job.evaluator_memory,
    }
    asked = {
        "rotated": settings.rotate,
        "stats": True,
        "levels": True,
        "model": settings.write_model,
        "quantized": job.exports,
    }
    parts = [folder for folder, wanted in asked.items() if wanted]
    lines += [
        "  memory       "
        + ", ".join(f"{size(n)} for each {who}" for who, n in memory.items() if n)
        + f", and up to {size(sizes.LIBRARIES)} more in each for its libraries",
        "  disk         "
        + ", ".join(f"{size(n)} for {what}" for what, n in disk(job, parts, device).items()),
    ]
    return "\n".join(lines)


def disk(job: Job, folders: Collection[str], device: str = "cuda") -> dict[str, int]:
    """The bytes that these folders of the output will take. A CPU may widen the rows."""
    found, options = {}, job.settings.calibrate
    if "rotated" in folders:
        found["the rotated model"] = job.size
    if "stats" in folders and job.corpus:
        rows = min(options.sampled_rows + FIRST_ROWS, job.corpus.tokens)
        expert_rows = min(options.expert_rows, job.corpus.tokens)
        dtype = job.engine_for("", job.corpus).on(torch.device(device)).dtype
        found["sampled rows"] = sizes.rows_size(job.plan, rows, expert_rows, dtype)
        found["statistics"] = _VECTOR_BYTES * sum(job.tap_widths.values())
    if "levels" in folders and job.selection.rounded:
        found["the levels"] = stored_bytes(job.selection, job.selection.rounded, job.shapes)
    if "model" in folders:
        found["the model"] = job.size
    if "quantized" in folders:
        tensors = {projection.tensor for projection in job.selection.projections}
        values = sum(math.prod(job.shapes[name]) for name in tensors)
        every = sum(map(math.prod, job.shapes.values()))
        unquantized = job.size * (every - values) // every
        quantized = stored_bytes(job.selection, job.selection.projections, job.shapes)
        found["the export"] = quantized + unquantized
    return found


def check_disk(output: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(output).free):
        raise SmoothError(
            f"This run will write about {size(needed)} to {output}, which has {size(free)} free. "
            "Make room, or choose another output_dir."
        )
