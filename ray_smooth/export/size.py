"""The bytes that quantized modules take, and that a whole export does."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection
from ray_smooth.plan.stacked import Shapes
from ray_smooth.utils.grouping import lists_by_key

_HEADER_BYTES = 110  # for a tensor, beside its module's name


def stored_bytes(
    selection: Selection,
    projections: Iterable[Projection],
    shapes: Shapes,
    dtype: torch.dtype = torch.bfloat16,
) -> int:
    """Their levels and steps, or an unquantized one's weights. `dtype` is the model's."""
    kinds = Counter(
        (selection.format(p, dtype) if p.module in selection.schemes else None, p.shape(shapes))
        for p in projections
    )
    total = 0
    for (form, shape), count in kinds.items():
        if form is None:
            total += count * dtype.itemsize * math.prod(shape)
        else:
            specs = form.describe(*shape).values()
            total += count * sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    return total


def weight_count(projections: Iterable[Projection], shapes: Shapes) -> int:
    return sum(math.prod(projection.shape(shapes)) for projection in projections)


def file_bytes(
    selection: Selection, projections: Sequence[Projection], shapes: Shapes, dtype: torch.dtype
) -> int:
    """`stored_bytes`, with at least the room that their tensors take in the files' headers."""
    tensors = {
        scheme: len(scheme.weights.format.describe(1, 1)) + scheme.needs_range
        for scheme in {selection.schemes.get(p.module) for p in projections}
        if scheme
    }
    own = (p for p in projections if p.module in selection.schemes)
    headers = sum(tensors[selection.schemes[p.module]] * _header(p.module) for p in own)
    return stored_bytes(selection, projections, shapes, dtype) + headers


@dataclass(frozen=True)
class Unquantized:
    """A model's tensors, as a result would hold them if nothing were quantized."""

    shapes: Shapes
    dtypes: Mapping[str, torch.dtype]
    size: int

    def export_bytes(self, selection: Selection) -> int:
        """The most that the export's shards will take."""

        def whole(name: str) -> int:
            return math.prod(self.shapes[name]) * self.dtypes[name].itemsize

        total = self.size + sum(map(_header, [*self.shapes, *(t.name for t in selection.caches)]))
        gone = (name for name in selection.by_tensor if name not in selection.untied)
        total -= sum(whole(name) + _header(name) for name in gone)
        by_dtype = lists_by_key((self.dtypes[p.tensor], p) for p in selection.projections).items()
        return total + sum(file_bytes(selection, own, self.shapes, kind) for kind, own in by_dtype)


def _header(name: str) -> int:
    return len(name.encode()) + _HEADER_BYTES
