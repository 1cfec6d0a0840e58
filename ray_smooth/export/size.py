"""The bytes that quantized modules take."""

import math
from collections import Counter
from collections.abc import Iterable

import torch

from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection
from ray_smooth.plan.stacked import Shapes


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
