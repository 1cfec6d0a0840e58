"""Finds the modules of a quantized source that can go into the export as they are."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ray_smooth.checkpoint.decoded import DecodedEntry
from ray_smooth.checkpoint.shards import DTYPES, Entry
from ray_smooth.export.selection import Selection
from ray_smooth.plan.site import Projection


def with_kept(
    selection: Selection, entries: Mapping[str, Entry], folded: Collection[str]
) -> Selection:
    """Keep the modules that have their target format, and none of the `folded` tensors.

    Fused matrices may share a scale, so they are kept together or not at all.
    """
    changed = {
        p.fused
        for p in selection.projections
        if p.tensor in folded or not _has_format(selection, p, entries[p.tensor])
    }
    kept = frozenset(p.module for p in selection.projections if p.fused not in changed)
    return replace(selection, kept=kept)


def rounded_twice(selection: Selection, entries: Mapping[str, Entry]) -> list[str]:
    """A warning if the export rounds modules again to the width that they have already."""
    again = [
        p.module
        for p in selection.projections
        if isinstance(entry := entries[p.tensor], DecodedEntry)
        and p.module not in selection.kept
        and entry.encoding.bits == selection.schemes[p.module].weights.numbers.bits
    ]
    if not again:
        return []
    return [
        f"{len(again):,} modules, such as {again[0]}, are rounded again to the width that they "
        "have already, which costs accuracy. A module keeps its levels if its format stays the "
        "same and smooth.exclude names it."
    ]


def _has_format(selection: Selection, projection: Projection, entry: Entry) -> bool:
    if not isinstance(entry, DecodedEntry) or projection.rows or projection.transposed:
        return False
    encoding, wanted = entry.encoding, selection.schemes[projection.module].weights
    steps = encoding.numbers, encoding.rows, encoding.columns
    if steps != (wanted.type, wanted.rows, wanted.columns):
        return False
    tensors = selection.format(projection, DTYPES[entry.dtype]).describe(*entry.shape)
    return tensors.keys() == entry.stored.keys() and all(
        spec.dtype == (stored := DTYPES[entry.stored[key].dtype])
        or spec.dtype.itemsize > stored.itemsize  # a wider float holds the same step
        for key, spec in tensors.items()
    )
