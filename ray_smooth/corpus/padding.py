"""Takes the padding off token ids that came without an attention mask."""

from collections.abc import Collection, Iterable
from itertools import groupby

_SURELY_PADDING = 16  # times one token at an end, whichever token it is


def unpadded(ids: list[int], pads: Collection[int], marks: Collection[int]) -> list[int]:
    """The ids without padding at either end. `marks` start or end a text, and may pad it too."""

    def padding(inwards: Iterable[int]) -> int:
        token, run = next(groupby(inwards))
        count = sum(1 for _ in run)
        if token in pads and token not in marks:
            return count
        return count - 1 if token in marks or count >= _SURELY_PADDING else 0

    if len(set(ids)) == 1:
        return [] if ids[0] in pads else ids
    return ids[padding(ids) : len(ids) - padding(reversed(ids))]
