"""Times the reducer at HY3's size, against an actor that only receives the same messages."""

from typing import Any

import numpy as np
import ray

from benchmarks.common import side_by_side
from ray_smooth.actors.cluster import connect
from ray_smooth.actors.reducer import Reducer
from ray_smooth.plan.site import Address, Layer, Tap
from ray_smooth.settings.schema import compose
from ray_smooth.stats.merge import VECTORS, ChunkStats, group_taps

LAYERS, EXPERTS, RANKS, CHUNKS = 80, 192, 16, 7
DENSE = [(4096, 1), (4096, 1), (8192, 64), (1024, 8), (1024, 8), (8192, None), (1536, None)]


def hy3_taps() -> list[Tap]:
    shapes = (DENSE + [(1536, None)] * EXPERTS) * LAYERS
    layer, address = Layer("", "", 0, ()), Address("", "input")
    return [
        Tap(str(number), "down", layer, width, (), shards, "source", address, None)
        for number, (width, shards) in enumerate(shapes)
    ]


def main() -> None:
    @ray.remote(num_cpus=0)
    class Sender:
        def __init__(self, rank: int, partial: ChunkStats) -> None:
            self._rank, self._partial = rank, partial

        def send(self, receiver: Any, chunk: int) -> None:
            ray.get(receiver.add.remote(chunk, self._rank, self._partial))

    @ray.remote(num_cpus=0)
    class Receiver:
        def add(self, chunk: int, rank: int, partial: ChunkStats) -> None:
            pass

    taps, random = hy3_taps(), np.random.default_rng(0)
    groups = group_taps(taps, RANKS)
    partial = ChunkStats(
        {
            g: random.random((len(VECTORS), len(some), g[0]), np.float32)
            for g, some in groups.items()
        },
        {g: np.ones((len(some), 2), np.int64) for g, some in groups.items()},
    )
    size = RANKS * sum(vectors.nbytes for vectors in partial.vectors.values())
    print(f"{len(taps):,} taps, {RANKS} ranks, {size / 1e6:.0f} MB for each chunk")
    with connect(compose({}).cluster):
        senders = [Sender.remote(rank, partial) for rank in range(RANKS)]

        def chunks_to(receiver: Any) -> Any:
            numbers = iter(range(CHUNKS))

            def send() -> None:
                chunk = next(numbers)
                ray.get([sender.send.remote(receiver, chunk) for sender in senders])

            return send

        reducer = Reducer.remote(taps, RANKS, 0.9, None)
        works = {"object store": chunks_to(Receiver.remote()), "reducer": chunks_to(reducer)}
        side_by_side(works, CHUNKS)
        assert ray.get(reducer.resume.remote()) == CHUNKS


if __name__ == "__main__":
    main()
