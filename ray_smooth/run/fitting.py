"""Finds the schemes that a job with `quant.max_size` starts from: each part's fewest bits."""

import math
from collections.abc import Iterator
from typing import Any

from ray_smooth.errors import SmoothError
from ray_smooth.export.schemes import fitting_group
from ray_smooth.export.selection import select
from ray_smooth.export.servable import check_exportable
from ray_smooth.export.size import Unquantized
from ray_smooth.plan.layout import Layout
from ray_smooth.plan.patterns import Patterns
from ray_smooth.plan.servers import vllm_quantizes
from ray_smooth.settings.schema import Quant
from ray_smooth.utils.notes import note
from ray_smooth.utils.progress import size

# Every GPU runs these. For its bytes the first loses less, and the second is the smaller.
_SMALL_PRESETS = ("nvfp4a16", "w4a16")
_ENDS = {"head": "nvfp4a16", "embedding": "w4a16"}
# Of the limit. A smaller end would gain little, and fewer servers load a quantized one.
_LEAST_END_SHARE = 0.02


def within_size(quant: Quant, layout: Layout, model: Unquantized, config: Any) -> Quant:
    """The user's own preset if that can fit, and else a smaller one. Raises if none can."""
    assert quant.max_size
    observed, sizes, obstacles = {tap.name for tap in layout.taps}, [], []
    for name, one in _candidates(quant, layout, model):
        with_ends = _with_ends(one, layout, model, config)
        selection = select(layout, with_ends)
        try:
            check_exportable(selection, layout.taps, model.shapes, observed, config)
        except SmoothError as error:
            obstacles.append(error)
            continue
        sizes.append(model.export_bytes(selection))
        # With 8 bits in the layers, a head of 4 would cause nearly all the loss.
        is_coarse = any(selection.is_coarse(p) for p in selection.projections if not p.outer)
        if (sizes[-1] if is_coarse else model.export_bytes(select(layout, one))) <= quant.max_size:
            if name:
                note(
                    f"For quant.max_size, the job starts from quant={name}, and adds bits to that."
                )
            return with_ends
    if not sizes:
        raise obstacles[0]
    raise SmoothError(
        f"quant.max_size={size(quant.max_size)} is out of reach. The least that is possible is "
        f"quant.max_size={_rounded_up(min(sizes))}, with four bits wherever a server takes them."
    )


def _candidates(quant: Quant, layout: Layout, model: Unquantized) -> Iterator[tuple[str, Quant]]:
    group = fitting_group(layout.projections, model.shapes, quant.group_size)
    quant = quant.model_copy(update={"group_size": group or quant.group_size})
    yield "", quant
    for name in _SMALL_PRESETS:
        yield name, quant.with_preset(name)


def _with_ends(quant: Quant, layout: Layout, model: Unquantized, config: Any) -> Quant:
    """With the head and the embedding in four bits, unless the user has said what they get."""
    assert quant.max_size
    patterns, every = Patterns(layout), [p for p in layout.outer if p.is_end]
    named = (*quant.ignore, *(p for p in quant.per_module or () if p != "*"))
    ends = [
        p
        for p in every
        if p.outer and vllm_quantizes(config, p.outer) and not patterns.first(named, p.modules)
        if fitting_group([p], model.shapes, quant.group_size) == quant.group_size
        if 2 * math.prod(p.shape(model.shapes)) > _LEAST_END_SHARE * quant.max_size
    ]
    # One of two tied ends would only add a copy.
    ends = [p for p in ends if all(one in ends for one in every if one.tensor == p.tensor)]
    rules = {**(quant.per_module or {}), **{p.module: _ENDS[str(p.outer)] for p in ends}}
    return quant.model_copy(update={"per_module": rules or None})


def _rounded_up(count: int) -> str:
    unit, name = next(
        one for one in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")) if count >= one[0]
    )
    return f"{math.ceil(100 * count / unit) / 100:g}{name}"
