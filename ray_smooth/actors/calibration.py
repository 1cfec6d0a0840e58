"""Runs the collectors and the reducer over a corpus."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray

from ray_smooth.actors import placement
from ray_smooth.actors.collector import Collector, rank_environments
from ray_smooth.actors.dispatch import dispatch, get
from ray_smooth.actors.reducer import Reducer
from ray_smooth.config import Settings
from ray_smooth.corpus.chunks import Chunk, Corpus
from ray_smooth.engines.base import EngineSpec
from ray_smooth.report.progress import Progress
from ray_smooth.stats.recorder import FIRST_ROWS, Sampling


def calibrate(
    spec: EngineSpec, corpus: Corpus, settings: Settings, folder: Path, manifest: dict[str, Any]
) -> None:
    replicas = min(settings.engine.replicas, len(corpus.chunks))
    each = placement.share(replicas * spec.ranks, placement.uses_gpus(settings.cluster))
    sampling = _sampling(settings, corpus)
    with TemporaryDirectory(prefix="ray-smooth-") as scratch, ExitStack() as stack:
        reducer: Any = Reducer.remote(spec.taps, spec.ranks, settings.calibrate.ema_momentum)  # type: ignore[attr-defined]
        stack.callback(ray.kill, reducer)
        wait = settings.cluster.wait_seconds
        engines = [
            stack.enter_context(
                placement.actors(Collector, spec.ranks, each, wait, spec, reducer, folder)
            )
            for _ in range(replicas)
        ]
        environments = [
            rank_environments(get([r.seat.remote() for r in ranks])) for ranks in engines
        ]
        starting = [
            rank.start.remote(variables, f"{scratch}/engine-{number}")
            for number, ranks in enumerate(engines)
            for rank, variables in zip(ranks, environments[number], strict=True)
        ]
        get(starting)

        def submit(ranks: list[Any], chunk: Chunk) -> list[Any]:
            shared = ray.put(chunk)
            return [rank.collect.remote(shared, sampling(chunk)) for rank in ranks]

        with Progress("calibrate", corpus.tokens, "tokens") as progress:
            for chunk, _ in dispatch(engines, corpus.chunks, submit):
                progress.advance(chunk.tokens)
        get(reducer.save.remote(folder, manifest))


def _sampling(settings: Settings, corpus: Corpus) -> Callable[[Chunk], Sampling]:
    options, sampled = settings.calibrate, corpus.row_chunks

    def for_chunk(chunk: Chunk) -> Sampling:
        first, later, experts = (
            -(-rows // len(sampled)) if chunk.number in sampled else 0
            for rows in (FIRST_ROWS, options.rows, options.expert_rows)
        )
        return Sampling(
            first, later, settings.seed, options.fraction, options.percentile_stride, experts
        )

    return for_chunk
