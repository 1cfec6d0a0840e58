"""Searches a shard from a checkpoint and saved statistics, reading only its own layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.config import Settings
from ray_smooth.errors import SmoothError
from ray_smooth.plan.policy import Step
from ray_smooth.plan.site import Tap
from ray_smooth.search.choose import scheme_of, search_steps
from ray_smooth.search.inputs import Evidence
from ray_smooth.search.results import Outcome
from ray_smooth.stats.rows import RowReader
from ray_smooth.stats.store import read_channels, read_manifest


def search_saved(
    steps: Sequence[Step],
    taps: Mapping[str, Tap],
    checkpoint: Checkpoint,
    folder: Path,
    settings: Settings,
    device: torch.device,
) -> list[Outcome]:
    manifest, stats = read_manifest(folder), read_channels(folder, taps)
    if missing := sorted(taps.keys() - stats.keys()):
        raise SmoothError(f"{folder} is damaged: it lacks {missing[0]}. Calibrate again.")
    rows = RowReader(folder, manifest["row_chunks"], manifest["ranks"], manifest["expert_rows"])
    evidence = Evidence(taps, stats, rows.read, checkpoint.read, device)
    return search_steps(
        steps, evidence, checkpoint.shapes, settings.search, scheme_of(settings.quant)
    )
