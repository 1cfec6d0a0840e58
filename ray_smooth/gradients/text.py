"""The part of the calibration text that the backward walk runs on, in padded batches."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_smooth.corpus.chunks import Corpus

TOKENS, BATCH_TOKENS = 16384, 4096


@dataclass(frozen=True)
class Padded:
    """Sequences as one batch. Padding follows each one's end, where it changes no earlier token."""

    sequences: list[np.ndarray]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        length = len(self.sequences[0])
        ids = np.stack([np.pad(ids, (0, length - len(ids)), "edge") for ids in self.sequences])
        return {"input_ids": torch.from_numpy(ids).long().to(device)}

    def kinds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Marks the first tokens and the later ones, with the sequences laid end to end."""
        lengths_S1 = torch.tensor([[len(ids)] for ids in self.sequences])
        position_SL = torch.arange(len(self.sequences[0])).expand(len(lengths_S1), -1)
        later_SL = (position_SL > 0) & (position_SL < lengths_S1)
        return (position_SL == 0).flatten().to(device), later_SL.flatten().to(device)


def gradient_text(corpus: Corpus) -> list[Padded]:
    """Sequences from all over the corpus, of about `TOKENS` together, the longest first."""
    every = [ids[:BATCH_TOKENS] for chunk in corpus.chunks for ids in chunk.streams["source"]]
    count = -(-len(every) * TOKENS // sum(map(len, every)))
    # One at random from each run. Even steps could miss one of two alternating kinds of text.
    runs, draw = np.array_split(range(len(every)), min(count, len(every))), random.Random(0)
    batches: list[list[np.ndarray]] = []
    for ids in sorted((every[draw.choice(run.tolist())] for run in runs), key=len, reverse=True):
        longest = len(batches[-1][0]) if batches else 0
        if not batches or longest * (len(batches[-1]) + 1) > BATCH_TOKENS or 2 * len(ids) < longest:
            batches.append([])
        batches[-1].append(ids)
    return [Padded(batch) for batch in batches]
