"""The searcher actors, which take shards of layers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import torch

from ray_smooth.actors import placement
from ray_smooth.actors.dispatch import dispatch
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.config import Settings
from ray_smooth.plan.policy import Plan, Step
from ray_smooth.plan.site import Tap
from ray_smooth.plan.sizes import searcher_memory
from ray_smooth.report.progress import Progress
from ray_smooth.search.batches import shards
from ray_smooth.search.results import Outcome
from ray_smooth.search.saved import search_saved


@ray.remote
class Searcher:
    def __init__(
        self, threads: int, device: str, checkpoint: Checkpoint, stats: Path, settings: Settings
    ) -> None:
        torch.set_num_threads(threads)
        self._context = checkpoint, stats, settings, torch.device(device)

    def search(self, steps: Sequence[Step], taps: Mapping[str, Tap]) -> list[Outcome]:
        return search_saved(steps, taps, *self._context)


def search(plan: Plan, checkpoint: Checkpoint, stats: Path, settings: Settings) -> list[Outcome]:
    shapes, cluster = checkpoint.shapes, settings.cluster
    work, taps = shards(plan, shapes), {tap.name: tap for tap in plan.taps}
    gpu = placement.uses_gpus(cluster)
    memory = 0 if gpu else searcher_memory(plan, shapes)
    count = placement.pool_size(cluster.searchers, len(work), gpu, memory)
    each = placement.share(count, gpu, memory)

    def submit(searcher: Any, steps: list[Step]) -> list[Any]:
        return [
            searcher.search.remote(steps, {n: taps[n] for step in steps for n in step.site.taps})
        ]

    found: dict[str, Outcome] = {}
    with (
        placement.actors(
            Searcher,
            count,
            each,
            cluster.wait_seconds,
            each.device,
            checkpoint,
            stats,
            settings,
            least=1,
        ) as pool,
        Progress("search", len(plan.steps), "sites") as progress,
    ):
        for steps, outcomes in dispatch(pool, work, submit):
            found |= {outcome.site: outcome for outcome in outcomes}
            progress.advance(len(steps))
    return [found[step.site.name] for step in plan.steps]
