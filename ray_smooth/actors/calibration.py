"""Runs the collectors and the reducer over a corpus."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import ray

from ray_smooth.actors import placement
from ray_smooth.actors.collector import Collector, Seat, rank_environments
from ray_smooth.actors.crew import Check, Crew
from ray_smooth.actors.dispatch import Task, dispatch, give_up
from ray_smooth.actors.reducer import Reducer
from ray_smooth.actors.session import Session
from ray_smooth.actors.waiting import Lost, ReducerLost, results
from ray_smooth.config import Cluster, Settings
from ray_smooth.corpus.chunks import Chunk, Corpus
from ray_smooth.engines.base import EngineSpec
from ray_smooth.journal import Journal
from ray_smooth.stats.recorder import FIRST_ROWS, Sampling

log = logging.getLogger(__name__)


class Replica(Crew):
    """The ranks of one engine."""

    def __init__(
        self, number: int, ranks: int, each: placement.Share, cluster: Cluster, start: Any = None
    ) -> None:
        super().__init__(Collector, f"replica {number}", ranks, each, cluster)
        self._start_engine = start
        self.seats: list[Seat] = []  # by rank

    def prepare(self, check: Check) -> None:
        wait = partial(results, timeout=self.cluster.timeout_seconds, check=check)
        seats = wait([actor.seat.remote() for actor in self.actors])
        variables = rank_environments(seats)
        wait([a.take_rank.remote(v) for a, v in zip(self.actors, variables, strict=True)])
        self.seats = [
            seats[i] for i in sorted(range(len(seats)), key=lambda i: int(variables[i]["RANK"]))
        ]
        if len(seats) > 1 or seats[0].gpu:
            for rank, seat in enumerate(self.seats):
                device = f"GPU {seat.gpu}" if seat.gpu else "CPU"
                where = f"node {seat.node[:8]} ({seat.address}), {device}"
                log.info("%s, rank %d: %s", self.label, rank, where)
        if self._start_engine:
            wait(self._start_engine(self))


def replicas(
    wanted: int | None, most: int, ranks: int, cluster: Cluster, start: Any = None
) -> list[Replica]:
    """`start` gives the calls that start an engine on a replica's actors."""
    gpu = placement.uses_gpus(cluster)
    count = min(wanted or placement.replicas_that_fit(ranks, gpu), most)
    each = placement.share(count * ranks, gpu)
    return [Replica(number, ranks, each, cluster, start) for number in range(count)]


def calibrate(
    session: Session,
    spec: EngineSpec,
    corpus: Corpus,
    settings: Settings,
    journal: Journal,
    manifest: dict[str, Any],
) -> int:
    """Write the statistics to the journal's `stats`. Returns the reducer's number of messages."""
    cluster, folder = session.cluster, journal.folder / "stats"
    session.release()
    with TemporaryDirectory(prefix="ray-smooth-") as scratch, ExitStack() as stack:
        shared = [ray.put(spec)]

        def start(replica: Replica) -> list[Any]:
            meeting = f"{scratch}/{uuid.uuid4().hex}"
            calls = (actor.start.options(name=f"load {spec.name}") for actor in replica.actors)
            return [call.remote(shared, folder, meeting) for call in calls]

        crews = replicas(settings.engine.replicas, len(corpus.chunks), spec.ranks, cluster, start)
        for crew in crews:
            stack.callback(crew.close)
        tries, momentum = 0, settings.calibrate.ema_momentum
        while True:
            saved = journal.folder / "totals.npz"
            reducer = Reducer.remote(spec.taps, spec.ranks, momentum, saved)  # type: ignore[attr-defined]
            try:
                # With nothing to resume, the engines need not wait for the reducer to start.
                resumes = [reducer.resume.remote()] if saved.exists() else []
                merged = sum(results(resumes, cluster.timeout_seconds))
                _collect(session, crews, reducer, merged, corpus, settings)
                return results([reducer.save.remote(folder, manifest)], cluster.timeout_seconds)[0]
            except (Lost, ReducerLost) as cause:
                if (tries := tries + 1) > cluster.retries:
                    raise give_up("the reducer", tries, cause) from cause
                log.warning("Lost the reducer (%s). Replacing it.", cause)
                session.retried()
            finally:
                ray.kill(reducer)


def _collect(
    session: Session,
    crews: Sequence[Crew],
    reducer: Any,
    saved: int,
    corpus: Corpus,
    settings: Settings,
) -> None:
    timeout = session.cluster.timeout_seconds
    if saved:
        log.info("Going on after %d of %d chunks.", saved, len(corpus.chunks))
    done = sum(chunk.tokens for chunk in corpus.chunks[:saved])
    with session.progress("calibrate", corpus.tokens, "tokens", done) as progress:
        tasks = [
            Task(
                f"calibrate chunk {chunk.number}",
                "collect",
                (chunk, sampling(settings, corpus, chunk), reducer, timeout / 2),
                progress.step(chunk.tokens),
            )
            for chunk in corpus.chunks[saved:]
        ]
        # The reducer holds every message that comes before its turn.
        dispatch(crews, tasks, session.retried, ahead=3 * len(crews))


def sampling(settings: Settings, corpus: Corpus, chunk: Chunk) -> Sampling:
    options, sampled = settings.calibrate, corpus.row_chunks
    first, later, experts = (
        -(-rows // len(sampled)) if chunk.number in sampled else 0
        for rows in (FIRST_ROWS, options.rows, options.expert_rows)
    )
    return Sampling(
        first, later, settings.seed, options.fraction, options.percentile_stride, experts
    )
