"""The part of the calibration text that the backward walk runs on, in padded batches."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_smooth.corpus.chunks import Corpus, scored
from ray_smooth.corpus.pictures import Pictures
from ray_smooth.modeling.sight import PICTURES
from ray_smooth.streaming.states import Batch

TOKENS, BATCH_TOKENS = 16384, 4096


@dataclass(frozen=True)
class Padded:
    """Sequences as one batch. Padding follows each one's end, where it changes no earlier token."""

    sequences: list[np.ndarray]
    pictures: Pictures | None = None  # of its only sequence

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))

    def inputs(self, device: torch.device) -> Batch:
        length = len(self.sequences[0])
        ids = np.stack([np.pad(ids, (0, length - len(ids)), "edge") for ids in self.sequences])
        shown = {PICTURES: self.pictures} if self.pictures else {}
        return {"input_ids": torch.from_numpy(ids).long().to(device), **shown}

    def predictions(self, device: torch.device) -> Tensor:
        """The positions whose predictions count, with the sequences laid end to end."""
        if self.pictures:
            counts_T = torch.from_numpy(scored(self.sequences[0], self.pictures)).to(device)
        else:
            counts_T = torch.logical_or(*self.kinds(device))
        return counts_T.nonzero()[:, 0]

    def kinds(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Marks the first tokens and the later ones, with the sequences laid end to end."""
        lengths_S1 = torch.tensor([[len(ids)] for ids in self.sequences])
        position_SL = torch.arange(len(self.sequences[0])).expand(len(lengths_S1), -1)
        later_SL = (position_SL > 0) & (position_SL < lengths_S1)
        return (position_SL == 0).flatten().to(device), later_SL.flatten().to(device)


def gradient_text(corpus: Corpus) -> list[Padded]:
    """Sequences from all over the corpus, of about `TOKENS` together, the longest first."""
    every = [(ids if shown else ids[:BATCH_TOKENS], shown) for ids, shown in corpus.sources]
    count = -(-len(every) * TOKENS // sum(len(ids) for ids, _ in every))
    # One at random from each run. Even steps could miss one of two alternating kinds of text.
    runs, draw = np.array_split(range(len(every)), min(count, len(every))), random.Random(0)
    chosen = [every[draw.choice(run.tolist())] for run in runs]
    batches: list[list[np.ndarray]] = []
    for ids in sorted((ids for ids, shown in chosen if not shown), key=len, reverse=True):
        longest = len(batches[-1][0]) if batches else 0
        if not batches or longest * (len(batches[-1]) + 1) > BATCH_TOKENS or 2 * len(ids) < longest:
            batches.append([])
        batches[-1].append(ids)
    return [*map(Padded, batches), *(Padded([ids], shown) for ids, shown in chosen if shown)]
