"""Cuts a sample's records to length, so that a prefix that they share leaves room for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ray_smooth.corpus import repeats
from ray_smooth.corpus.encode import Draft, Encoder, Example

_CROWDED_SHARE = 0.1  # of a sample. Fewer crowded sequences are near copies, not a shared prompt


@dataclass(frozen=True)
class Fitted:
    examples: list[Example]
    longest_prefix: int = 0  # among the sequences whose prefix was shortened
    needs_more: bool = False  # whether a prefix runs to the end of what was held of its record


def fit(drafts: Sequence[Draft], encoder: Encoder, others: Sequence[Draft] = ()) -> Fitted:
    """The examples of the drafts. `others` are more drafts that they may share a prefix with.

    A sequence is crowded if it is too long, and over half of its room would go to a shared prefix.
    """
    length, ids = encoder.length, [encoder.uncut(draft) for draft in drafts]
    examples = [encoder.example(draft, own) for draft, own in zip(drafts, ids, strict=True)]
    movable = [
        number
        for number, draft in enumerate(drafts)
        if examples[number].cut and not draft.fixed and draft.target is None
    ]
    if not movable:
        return Fitted(examples)
    every = [*zip(drafts, ids, strict=True), *((draft, encoder.uncut(draft)) for draft in others)]
    # Copies of one whole record share everything, and have nothing to make room for.
    distinct = {own.tobytes() if draft.whole else n: own for n, (draft, own) in enumerate(every)}
    hashes = [repeats.contexts(own) for own in distinct.values()]
    shared = repeats.found_in(hashes, least=2)
    in_starts = repeats.found_in([own[:length] for own in hashes], least=2)
    crowded = {}
    for number in movable:
        own = repeats.contexts(ids[number])
        fresh = length - int(repeats.among(own[:length], in_starts).sum())  # if cut at its end
        prefix = repeats.prefix_length(repeats.among(own, shared), gap=max(length // 2, 1))
        gains = fresh <= max(len(own) - prefix, 2 * repeats.CONTEXT) or not drafts[number].whole
        if fresh < length // 2 < prefix and gains:
            crowded[number] = prefix
    if not crowded or len(crowded) < _CROWDED_SHARE * len(drafts):
        return Fitted(examples)
    for turn, (number, prefix) in enumerate(crowded.items()):
        if prefix == len(ids[number]):  # all of it is shared, as when a later request repeats it
            prefix = max(prefix - length // 2, length // 2)
        kept, left = repeats.shortened(ids[number], prefix, length, turn)
        examples[number] = replace(examples[number], source=kept.astype(np.int32), prefix=left)
    needs_more = any(
        not drafts[number].whole and prefix + length > len(ids[number])
        for number, prefix in crowded.items()
    )
    return Fitted(examples, max(crowded.values()), needs_more)
