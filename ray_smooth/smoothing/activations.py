"""Reads what calibration saw at a tap, with the earlier sites' scales applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ray_smooth.checkpoint.fold import Folds
from ray_smooth.plan.site import Layer, Site, Tap
from ray_smooth.smoothing.problem import Rows, first_token_weight
from ray_smooth.stats.gradients import Gradients, Weighed
from ray_smooth.stats.rows import Sample
from ray_smooth.stats.table import TapStats
from ray_smooth.utils.grouping import lists_by_key

# The weight of all first tokens, if all later ones count 1. Every later token attends to the first.
_ATTENDED, _ROUTED, _SPIKING = 0.25, 0.5, 4.0
_SPIKE = 4.0  # times the later tokens' largest value
# An expert may have no rows, and the solver takes a single one for a whole tensor's range.
_LEAST_ROWS = 2
_HIDDEN = ("down", "experts")


@dataclass(frozen=True)
class SearchData:
    """A model's tensors and what calibration saw, on disk or in memory."""

    taps: Mapping[str, Tap]
    stats: Mapping[str, TapStats]
    rows: Callable[[Tap, int], Sample]
    tensor: Callable[[str], Tensor]
    device: torch.device
    gradients: Gradients | None = None
    most_rows: int = 1 << 30


@dataclass(frozen=True)
class Activations:
    """A batch of taps, with the first tokens weighed apart."""

    first: Rows
    later: Sequence[Tensor]
    mean_square_BC: Tensor  # over all tokens, weighted as the rows are
    later_weights: Sequence[Tensor] | None = None  # None: all count alike

    def rows(self, chosen: slice) -> Rows:
        """The first tokens, and these of the later ones."""
        later = _averaged([later_RC[chosen] for later_RC in self.later])
        if self.later_weights:
            weights_BR = pad_sequence([own[chosen] for own in self.later_weights], batch_first=True)
            later = Rows(later.values_BRC, weights_BR / weights_BR.sum(1, True).clamp(min=1e-30))
        values_BRC = torch.cat([self.first.values_BRC, later.values_BRC], 1)
        weights_BR = torch.cat([self.first.weights_BR, later.weights_BR], 1)
        if (missing := _LEAST_ROWS - weights_BR.shape[1]) > 0:
            return Rows(pad(values_BRC, (0, 0, 0, missing)), pad(weights_BR, (0, missing)))
        return Rows(values_BRC, weights_BR)


class TapReader:
    def __init__(self, data: SearchData, earlier: Folds, use_ema: bool = False) -> None:
        self._data, self._earlier, self._use_ema = data, earlier, use_ema
        self.is_weighed = data.gradients is not None

    def vectors(self, taps: Sequence[str], name: str) -> Tensor:
        if name == "magnitude":
            name = "ema" if self._use_ema else "clipped"
        values_BC = np.stack([getattr(self._data.stats[tap], name) for tap in taps])
        rows = torch.from_numpy(values_BC).to(self._data.device)
        power = 2 if name.endswith("square") else 1
        return torch.stack(
            [self._earlier.shrink(*pair, power) for pair in zip(taps, rows, strict=True)]
        )

    def counts(self, taps: Sequence[str], name: str) -> Tensor:
        counts = [float(getattr(self._data.stats[tap], name)) for tap in taps]
        return torch.tensor(counts, dtype=torch.float32, device=self._data.device)

    def sample(self, tap: str, limit: int) -> Sample:
        sample = self._data.rows(self._data.taps[tap], min(limit, self._data.most_rows))
        parts = (x.to(self._data.device).float() for x in (sample.first_RC, sample.later_RC))
        return Sample(*(self._earlier.shrink(tap, x) for x in parts))

    def activations(
        self, taps: Sequence[str], kind: str, columns_BC: Tensor, limit: int
    ) -> Activations:
        """Up to `limit` later rows of each tap, and its first tokens.

        `kind` is that of a site there, and `columns_BC` has the sums of squares of its sinks.
        """
        gradients, limit = self._data.gradients, min(limit, self._data.most_rows)
        if weighed := [
            own for t in taps if gradients and (own := gradients.rows(self._data.taps[t]))
        ]:
            return self._weighed(taps, weighed, limit)
        samples = [self.sample(tap, limit) for tap in taps]
        first = _averaged([sample.first_RC for sample in samples])
        later_square = self.vectors(taps, "later_mean_square")
        tokens_B, sequences_B = (self.counts(taps, name) for name in ("tokens", "sequences"))
        first_square = (first.weights_BR[..., None] * first.values_BRC.square()).sum(1)
        first_B = first_token_weight(
            (first_square * columns_BC).sum(-1),
            (later_square * columns_BC).sum(-1),
            natural=sequences_B / (tokens_B - sequences_B).clamp(min=1),
        )
        layers = [self._data.taps[tap].layer for tap in taps]
        if kind == "attention":
            first_B = first_B.new_tensor([_ROUTED if one.experts else _ATTENDED for one in layers])
        elif kind == "experts":
            weights = [_SPIKING if self._spikes(layer) else _ATTENDED for layer in layers]
            first_B = first_B.new_tensor(weights)
        return Activations(
            Rows(first.values_BRC, first.weights_BR * first_B[:, None]),
            [sample.later_RC for sample in samples],
            later_square + first_B[:, None] * first_square,
        )

    def _weighed(self, taps: Sequence[str], weighed: Sequence[Weighed], limit: int) -> Activations:
        """The backward walk's rows, and then the others, unless it has seen the whole text."""
        assert self._data.gradients
        plain_BC = self.vectors(taps, "later_mean_square")
        first, first_weights, later, later_weights, squares = [], [], [], [], []
        for tap, own, plain_C in zip(taps, weighed, plain_BC, strict=True):
            count, others_RC = len(own.later_R), own.later_RC[:0]
            square_C = self._earlier.shrink(tap, own.later_RC.square().T @ own.later_R, 2)
            if self._data.gradients.cover_all and count:
                square_C /= count
            else:
                others_RC = self.sample(tap, max(limit - count, 0)).later_RC
                square_C = (square_C + max(count, 1) * plain_C) / (count + max(count, 1))
            later.append(torch.cat([self._earlier.shrink(tap, own.later_RC[:limit]), others_RC]))
            later_weights.append(
                torch.cat([own.later_R[:limit], others_RC.new_ones(len(others_RC))])
            )
            first.append(self._earlier.shrink(tap, own.first_RC))
            first_weights.append(own.first_R / max(count, 1))
            squares.append(square_C + first[-1].square().T @ first_weights[-1])
        padded = (pad_sequence(some, batch_first=True) for some in (first, first_weights))
        return Activations(Rows(*padded), later, torch.stack(squares), later_weights)

    def _spikes(self, layer: Layer) -> bool:
        """Whether this layer's experts give first tokens the huge values that mark them later."""
        data = self._data
        taps = [t for t in data.taps.values() if t.layer == layer and t.group in _HIDDEN]
        largest, later = (
            max((getattr(data.stats[tap.name], name).max() for tap in taps), default=0)
            for name in ("absmax", "later_absmax")
        )
        return bool(largest > _SPIKE * later)


def taps_read(sites: Sequence[Site], observed: Mapping[str, Tap]) -> dict[str, Tap]:
    """The taps whose statistics a search of these sites reads."""
    names = {name for site in sites for name in (*site.taps, site.source_tap)}
    layers = {site.layer.name for site in sites if site.kind == "experts"}
    return {
        name: tap
        for name, tap in observed.items()
        if name in names or (tap.group in _HIDDEN and tap.layer.name in layers)
    }


def loudest_hidden(
    observed: Mapping[str, Tap], column: Callable[[str], Mapping[str, np.ndarray]]
) -> dict[str, set[str]]:
    """For each layer with experts, the one or two taps that show whether they make spikes."""
    taps = (tap for tap in observed.values() if tap.layer.experts and tap.group in _HIDDEN)
    hidden = lists_by_key((tap.layer.name, tap.name) for tap in taps)
    loudest: dict[str, set[str]] = {layer: set() for layer in hidden}
    for values in map(column, ("absmax", "later_absmax") if hidden else ()):
        for layer, names in hidden.items():
            loudest[layer].add(max((values[name].max(), name) for name in names)[1])
    return loudest


def _averaged(samples: Sequence[Tensor]) -> Rows:
    """Each site's rows count 1 together. Rows of no weight fill up the smaller samples."""
    values_BRC = pad_sequence(list(samples), batch_first=True)
    counts_B1 = torch.tensor([len(rows) for rows in samples], device=values_BRC.device)[:, None]
    real_BR = torch.arange(values_BRC.shape[1], device=values_BRC.device) < counts_B1
    return Rows(values_BRC, real_BR.float() / counts_B1.clamp(min=1))
