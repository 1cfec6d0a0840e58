"""The calibration's walk to the logits and back, which weighs its tokens and outputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ray_smooth.engines.base import EngineSpec
from ray_smooth.gradients.layerwise import Backward, Course, Forward
from ray_smooth.gradients.text import gradient_text
from ray_smooth.run.job import Job
from ray_smooth.run.journal import Journal
from ray_smooth.stages.measuring import evaluation_pool, state_bytes
from ray_smooth.stages.walking import Part, saves_every
from ray_smooth.stats.store import add_to_manifest
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.grouping import lists_by_key


def backward_part(job: Job, engine: EngineSpec, device: str, within: Journal, stats: Path) -> Part:
    """It adds its files to the manifest in `stats`, which must be there once the walk has ended."""
    assert job.corpus
    text, name = gradient_text(job.corpus), engine.on(torch.device(device)).dtype
    name = "bfloat16" if name == "float16" else name  # in which small gradients would be lost
    journal = Journal(within.folder / "backward", {"device": device})
    lanes, tokens = {str(n): one for n, one in enumerate(text)}, sum(one.tokens for one in text)
    expert_rows = job.settings.calibrate.expert_rows if job.settings.calibrate.experts else 0
    course = Course(lanes, getattr(torch, name), engine.seed, expert_rows, journal.folder, stats)
    *earlier, last = job.layout.layers
    forward = {layer.name: layer for layer in earlier}
    backward = {last.name: last} | {f"{one.name}, back": one for one in reversed(earlier)}
    linears = lists_by_key((p.layer, p) for p in job.layout.projections if not p.expert)

    def visit(place: str) -> Forward:
        if layer := forward.get(place):
            return Forward(job.layered, layer, course)
        return Backward(job.layered, backward[place], course, linears.get(backward[place], ()))

    def conclude(results: Mapping[str, Any]) -> None:
        files = dict(sorted(item for one in results.values() for item in one.items()))
        add_to_manifest(stats, {"gradient_tokens": tokens}, files)

    return Part(
        "weigh",
        "steps",
        evaluation_pool(job),
        journal,
        sizes=dict.fromkeys((*forward, *backward), 1),
        visit=visit,
        conclude=conclude,
        lanes=list(lanes),
        saves_every=saves_every(state_bytes(job, tokens, name), job.layer_bytes),
        stands=lambda _, files: not changed_files(stats, files),
    )
