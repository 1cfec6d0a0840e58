"""Accumulates one rank's statistics for one chunk. Only `finish` waits for the device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Tap
from ray_smooth.stats import merge
from ray_smooth.stats.experts import ExpertsRecorder, RoutedRows
from ray_smooth.stats.reservoir import Reservoir, row_keys
from ray_smooth.stats.rows import ExpertRows, Sample
from ray_smooth.utils.gpus import HAS_TRITON
from ray_smooth.utils.pulse import step_done

FIRST_ROWS = 32  # rows of first tokens to keep, over the whole corpus

_BLOCK_COLUMNS = 512  # a copy of them stays in a CPU's cache
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Sampling:
    """What to keep from a chunk, beside the running vectors."""

    first_rows: int = 0
    later_rows: int = 0
    seed: int = 0
    fraction: float = 1.0  # the percentile to clip at
    stride: int = 1
    expert_rows: int = 0


@dataclass(frozen=True)
class _Batch:
    tokens: int
    first_T: Tensor  # marks first tokens
    first: Tensor  # their rows
    strided: Tensor | None  # the rows that count for the percentile
    keys_T: Tensor | None  # where rows are sampled


class Recorder:
    """Accumulates the taps' vectors and sampled rows over one chunk.

    An engine calls `begin_batch` before each forward pass, and its hooks call `feed`. `lengths`
    holds the length of every sequence in the chunk, by stream, where they are known.
    """

    def __init__(
        self,
        taps: Sequence[Tap],
        ranks: int,
        device: torch.device,
        sampling: Sampling,
        lengths: Mapping[str, Sequence[int]],
    ) -> None:
        self._sampling, self._device, self._lengths = sampling, device, lengths
        self._groups = merge.group_taps(taps, ranks)
        self._buffers = {
            group: torch.zeros(
                len(merge.VECTORS), len(members), group[0], dtype=torch.float32, device=device
            )
            for group, members in self._groups.items()
        }
        self._vectors: dict[str, Sequence[Tensor]] = {}
        self._layers: dict[Layer, ExpertsRecorder] = {}
        self._expert_taps: dict[Layer, list[Tap]] = {}
        self._places: dict[Layer, Tensor] = {}  # of a layer's experts, in their group's buffer
        for group, members in self._groups.items():
            self._allot(members, self._buffers[group])
        self._taps = {tap.name: tap for tap in taps}
        self._counts = {name: [0, 0] for name in self._vectors}
        self._batches: dict[str, _Batch] = {}
        self._reservoirs: dict[str, Reservoir] = {}
        self._rows: dict[str, Tensor] = {}
        self._largest: dict[str, Tensor] = {}
        self._keep = {stream: self._tail_length(sizes) for stream, sizes in lengths.items()}

    def _allot(self, members: Sequence[Tap], buffer: Tensor) -> None:
        starts: dict[Layer, int] = {}
        for index, tap in enumerate(members):
            if tap.expert is None:
                self._vectors[tap.name] = buffer[:, index].unbind()
            else:
                starts.setdefault(tap.layer, index)
                self._expert_taps.setdefault(tap.layer, []).append(tap)
        rows = self._sampling.first_rows, self._sampling.expert_rows
        for layer, start in starts.items():
            assert layer.experts
            self._places[layer] = buffer[:, start : start + len(self._expert_taps[layer])]
            self._layers[layer] = ExpertsRecorder(
                layer.experts.count, buffer.shape[2], rows, self._device
            )

    def rewind(self) -> None:
        """Prepare for the same batches to come again, for other taps."""
        self._reservoirs.clear()

    def begin_batch(
        self, stream: str, ids_T: Tensor, positions_T: Tensor, lengths: Sequence[int]
    ) -> None:
        """Announce whole sequences, laid end to end in any order."""
        step_done()
        sampling = self._sampling
        strided = None
        if sampling.fraction < 1:
            strided = _where(positions_T % sampling.stride == 0, self._strided(lengths))
        first_T = positions_T == 0
        keys_T = None
        if sampling.later_rows:
            if stream not in self._reservoirs:
                self._reservoirs[stream] = Reservoir(
                    sampling.first_rows, sampling.later_rows, self._device
                )
            keys_T = row_keys(ids_T, positions_T, len(lengths), sampling.seed)
            self._reservoirs[stream].begin_batch(keys_T, first_T)
        first = _where(first_T, len(lengths))
        self._batches[stream] = _Batch(len(ids_T), first_T, first, strided, keys_T)

    def feed_experts(self, layer: Layer, routed: RoutedRows, sample: bool = True) -> None:
        experts, batch = self._layers[layer], self._batches[self._expert_taps[layer][0].stream]
        rows, width = routed.hidden_SC.shape
        if width != experts.width or rows % batch.tokens or rows != len(routed.experts_S):
            raise SmoothError(
                f"The experts of {layer.name} gave {rows} rows of {width} channels for "
                f"{batch.tokens} tokens of {experts.width}. "
                "The architecture disagrees with the engine."
            )
        sample = sample and self._sampling.expert_rows > 0
        experts.feed(routed, batch.first_T, batch.keys_T if sample else None)

    def feed(self, tap: Tap, x: Tensor) -> None:
        vectors, batch = self._vectors[tap.name], self._batches[tap.stream]
        if x.numel() != batch.tokens * len(vectors[0]):
            raise SmoothError(
                f"The tap {tap.name} expected {batch.tokens} tokens of {len(vectors[0])} channels "
                f"and got {tuple(x.shape)}. The architecture disagrees with the engine."
            )
        x_TC = x.reshape(batch.tokens, -1)
        if tap.stream in self._reservoirs:
            self._rows[tap.name] = self._reservoirs[tap.stream].update(
                self._rows.get(tap.name), x_TC
            )
        if batch.strided is not None:
            self._keep_largest(tap, x_TC.index_select(0, batch.strided).abs_())
        later = vectors[merge.LATER_MAX], vectors[merge.LATER_SQUARES]
        first = vectors[merge.FIRST_MAX], vectors[merge.FIRST_SQUARES]
        if len(batch.first):
            _add(*_columns(x_TC.index_select(0, batch.first)), *first)
        _add(*_later_columns(x_TC, batch), *later)
        self._counts[tap.name][0] += batch.tokens
        self._counts[tap.name][1] += len(batch.first)

    def finish(self) -> tuple[merge.ChunkStats, dict[str, Sample]]:
        """The vectors, and the rows of each tap and of each layer's experts."""
        for name, (tokens, _) in self._counts.items():
            self._require_all(name, self._taps[name].stream, tokens)
        for buffer in self._buffers.values():
            buffer[merge.CLIPPED] = torch.maximum(buffer[merge.FIRST_MAX], buffer[merge.LATER_MAX])
        for name, largest in self._largest.items():
            self._vectors[name][merge.CLIPPED].copy_(largest.amin(0))
        samples: dict[str, Sample] = {**self._finish_experts()}
        vectors = {group: buffer.cpu().numpy() for group, buffer in self._buffers.items()}
        self._require_finite(vectors)
        counts = {
            group: np.array([self._counts[tap.name] for tap in members])
            for group, members in self._groups.items()
        }
        filled = {stream: reservoir.filled() for stream, reservoir in self._reservoirs.items()}
        while self._rows:
            name, rows_RC = self._rows.popitem()
            slots = filled[self._taps[name].stream]
            samples[name] = Sample(*(rows_RC.index_select(0, some).cpu() for some in slots))
        return merge.ChunkStats(vectors, counts), samples

    def _finish_experts(self) -> dict[str, ExpertRows]:
        samples = {}
        for layer, experts in self._layers.items():
            assert layer.experts
            taps, counts = self._expert_taps[layer], experts.counts()
            routed = any(tokens for tokens, _ in counts)
            self._require_all(layer.experts.name, taps[0].stream, experts.tokens if routed else 0)
            numbers = [tap.expert or 0 for tap in taps]
            self._places[layer].copy_(experts.vectors()[:, numbers])
            self._counts |= {tap.name: counts[n] for tap, n in zip(taps, numbers, strict=True)}
            if sample := experts.sample():
                samples[layer.experts.name] = sample
        return samples

    def _require_all(self, name: str, stream: str, tokens: int) -> None:
        if not tokens:
            raise SmoothError(f"The tap {name} never fired: the model does not run that module.")
        expected = sum(self._lengths.get(stream, [tokens]))
        if tokens != expected:
            raise SmoothError(f"The tap {name} saw {tokens} tokens of a chunk of {expected}.")

    def _strided(self, lengths: Sequence[int]) -> int:
        return sum(-(-length // self._sampling.stride) for length in lengths)

    def _tail_length(self, lengths: Sequence[int]) -> int:
        """How many of the largest values to keep. The percentile is the smallest of them."""
        count = self._strided(lengths)
        return count - max(math.ceil(round(self._sampling.fraction * count, 6)), 1) + 1

    def _keep_largest(self, tap: Tap, size_TC: Tensor) -> None:
        if tap.name in self._largest:
            size_TC = torch.cat([self._largest[tap.name], size_TC])
        keep = min(self._keep[tap.stream], len(size_TC))
        self._largest[tap.name] = size_TC.topk(keep, 0, sorted=False).values

    def _require_finite(self, vectors: Mapping[merge.Group, np.ndarray]) -> None:
        broken = {
            members[index].name
            for group, members in self._groups.items()
            for index in np.flatnonzero(~np.isfinite(vectors[group]).all((0, 2)))
        }
        if broken:
            raise NonFiniteActivation(
                f"The activation {next(name for name in self._taps if name in broken)} is not "
                "finite. If the model overflows in float16, set engine.dtype=bfloat16 or float32."
            )


class NonFiniteActivation(SmoothError):
    """A tap saw a NaN or an infinity. The caller should first look for a damaged weight."""


def _where(mask_T: Tensor, count: int) -> Tensor:
    """`nonzero` for a known count, which spares the wait for the device."""
    return (~mask_T).to(torch.uint8).argsort(stable=True)[:count]


def _later_columns(x_TC: Tensor, batch: _Batch) -> tuple[Tensor, Tensor]:
    if x_TC.is_cuda and HAS_TRITON:
        from ray_smooth.stats.fused import later_columns

        return later_columns(x_TC, batch.first_T)
    blocks = x_TC.split(_BLOCK_COLUMNS, 1) if x_TC.is_cpu else [x_TC]
    absmax, squares = zip(*(_columns(block, batch.first) for block in blocks), strict=True)
    return torch.cat(absmax), torch.cat(squares)


def _columns(x_TC: Tensor, left_out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each column's absmax and sum of squares, without the rows `left_out`."""
    # Without their signs, floats are ordered as their bits, which a CPU compares far faster.
    integer = _INTEGERS[x_TC.element_size()]
    bits_TC = x_TC.view(integer) & torch.iinfo(integer).max
    if left_out is not None:
        bits_TC.index_fill_(0, left_out, 0)
    return bits_TC.amax(0).view(x_TC.dtype), bits_TC.view(x_TC.dtype).float().square_().sum(0)


def _add(
    absmax_C: Tensor, squares_C: Tensor, running_absmax_C: Tensor, running_squares_C: Tensor
) -> None:
    torch.maximum(running_absmax_C, absmax_C, out=running_absmax_C)
    running_squares_C += squares_C
