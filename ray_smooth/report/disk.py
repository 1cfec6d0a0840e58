"""The disk that a run will take."""

import shutil
from collections.abc import Collection
from pathlib import Path

import torch

from ray_smooth.errors import SmoothError
from ray_smooth.export.size import stored_bytes
from ray_smooth.gradients.text import gradient_text
from ray_smooth.plan import sizes
from ray_smooth.plan.configs import language_config
from ray_smooth.run.job import Job
from ray_smooth.stats.recorder import FIRST_ROWS
from ray_smooth.utils.progress import size

_VECTOR_BYTES = 6 * 4 + 32  # of a channel, in the statistics and in the reducer's saved totals


def folders_of(job: Job) -> list[str]:
    """Those that a fresh run writes."""
    settings = job.settings
    asked = {"rotated": settings.rotate, "stats": True, "levels": True}
    asked |= {"model": settings.write_model, "quantized": job.exports}
    return [folder for folder, wanted in asked.items() if wanted]


def free_room(output: Path) -> int:
    """On the disk that has this folder, or will have it."""
    return shutil.disk_usage(next(p for p in (output, *output.parents) if p.exists())).free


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
        if options.gradients:
            tokens = sum(one.tokens for one in gradient_text(job.corpus))
            found["the gradients"] = sizes.gradients_size(job.layout, job.shapes, tokens)
            hidden = language_config(job.config).hidden_size
            found["layer inputs"] = sizes.layer_inputs_size(job.layout, job.shapes, hidden, tokens)
        found["statistics"] = _VECTOR_BYTES * sum(job.tap_widths.values())
    if "levels" in folders and job.selection.rounded:
        found["the levels"] = stored_bytes(job.selection, job.selection.rounded, job.shapes)
    if "model" in folders:
        found["the model"] = job.size
    if "quantized" in folders:
        found["the export"] = least = job.ladder.model.export_bytes(job.selection)
        if limit := job.settings.quant.max_size:
            found["the export"] = max(min(limit, job.size), least)
            # From 4 bits to 8, a module takes twice the bytes that it adds.
            found["the raised levels"] = min(2 * (found["the export"] - least), job.size // 2)
    return found


def check_disk(output: Path, needed: int) -> None:
    if needed > (free := free_room(output)):
        raise SmoothError(
            f"This run will write about {size(needed)} to {output}, which has {size(free)} free. "
            "Make room, or choose another output_dir."
        )
