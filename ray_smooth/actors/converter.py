"""The converter actors, which write the shards in pieces and then run the gate on them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
import torch

from ray_smooth.actors import placement
from ray_smooth.actors.dispatch import dispatch
from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import Edit, edits_by_tensor
from ray_smooth.checkpoint.reader import Checkpoint
from ray_smooth.config import Cluster
from ray_smooth.plan.policy import Plan
from ray_smooth.plan.site import Layer
from ray_smooth.plan.sizes import converter_memory
from ray_smooth.quality.verify import verify_copies, verify_layer
from ray_smooth.report.progress import Progress
from ray_smooth.search.results import load_scales

Edits = Mapping[str, Sequence[Edit]]


@ray.remote
class Converter:
    def __init__(self, threads: int, source: Checkpoint, target: Checkpoint, scales: Path) -> None:
        torch.set_num_threads(threads)
        self._source, self._target, self._scales = source, target, scales

    def write(self, names: Sequence[str], edits: Edits) -> None:
        writer.write_piece(self._source, self._target, names, edits, self._scales_for(edits))

    def verify_copies(self, names: Sequence[str]) -> None:
        verify_copies(self._source, self._target, names)

    def verify_layer(self, layer: Layer, edits: Edits) -> dict[str, float]:
        scales = self._scales_for(edits)
        return verify_layer(layer, self._source, self._target, edits, scales, torch.device("cpu"))

    def _scales_for(self, edits: Edits) -> dict[str, torch.Tensor]:
        return load_scales(
            self._scales, {edit.site.name for some in edits.values() for edit in some}
        )


def convert(
    plan: Plan, source: Checkpoint, scales: Path, folder: Path, cluster: Cluster
) -> dict[str, dict[str, float]]:
    """Write the shards into `folder` and verify them. Returns the gate's errors by layer."""
    target = writer.create_shards(source, folder)
    layers = {
        layer: edits_by_tensor(s.site for s in steps) for layer, steps in plan.by_layer().items()
    }
    edits = {name: some for by_tensor in layers.values() for name, some in by_tensor.items()}
    memory = converter_memory(plan, source.shapes)
    count = placement.pool_size(cluster.converters, len(layers), False, memory)
    each, pieces = placement.share(count, False, memory), writer.pieces(source, count)

    def write(converter: Any, names: list[str]) -> list[Any]:
        return [
            converter.write.remote(names, {name: edits[name] for name in names if name in edits})
        ]

    def verify(converter: Any, task: Layer | list[str]) -> list[Any]:
        if isinstance(task, Layer):
            return [converter.verify_layer.remote(task, layers[task])]
        return [converter.verify_copies.remote([name for name in task if name not in edits])]

    errors = {}
    with placement.actors(
        Converter, count, each, cluster.wait_seconds, source, target, scales, least=1
    ) as pool:
        with Progress("convert", source.size(), "B") as progress:
            for names, _ in dispatch(pool, pieces, write):
                progress.advance(source.size(names))
        checks: list[Layer | list[str]] = [*layers, *pieces]
        with Progress("gate", len(checks), "checks") as progress:
            for task, result in dispatch(pool, checks, verify):
                if isinstance(task, Layer):
                    errors[task] = result
                progress.advance(1)
    return {layer.name: errors[layer] for layer in layers}
