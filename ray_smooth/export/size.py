"""The bytes that quantized modules take."""

import math
from collections import Counter
from collections.abc import Iterable

from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection
from ray_smooth.plan.stacked import Shapes


def stored_bytes(selection: Selection, projections: Iterable[Projection], shapes: Shapes) -> int:
    """Their levels and steps, in a 16-bit model. An unquantized one takes 2 bytes a weight."""
    kinds = Counter(
        (selection.format(p) if p.module in selection.schemes else None, p.shape(shapes))
        for p in projections
    )
    total = 0
    for (form, shape), count in kinds.items():
        if form is None:
            total += count * 2 * math.prod(shape)
        else:
            specs = form.describe(*shape).values()
            total += count * sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs)
    return total


def weight_count(projections: Iterable[Projection], shapes: Shapes) -> int:
    return sum(math.prod(projection.shape(shapes)) for projection in projections)
