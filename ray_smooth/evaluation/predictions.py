"""Compares models by their predictions: KL divergence, perplexity and the likeliest token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ray_smooth.corpus.chunks import scored
from ray_smooth.errors import SmoothError
from ray_smooth.evaluation.intervals import bounded_exp, half_width, positive_interval
from ray_smooth.modeling.sight import PICTURES
from ray_smooth.plan.sizes import LOGITS_BLOCK
from ray_smooth.streaming.model import StreamedModel
from ray_smooth.streaming.states import Batch, State
from ray_smooth.utils.records import Record, StageRecord

VARIANTS = ORIGINAL, QUANTIZED, SMOOTHED = "original", "quantized", "smoothed"
FP8 = "fp8_dynamic"  # a fourth, to hold the others against: unsmoothed, and rounded to nearest
NOISE = 1.1  # KL figures within this factor count as equal
_PLAINLY = 3.0  # times as much is worse, even if a few sequences give too wide an interval
_NO_LOSS = 1e-7  # what float32's own rounding can add to a KL divergence

# What is summed over a sequence's positions. Its last one predicts no token of the text.
_SUMS = _POSITIONS, _PREDICTED, _KL, _SURPRISE, _SAME = range(5)


class EvaluationRecord(StageRecord):
    tokens: int
    original: Record
    quantized: Record
    smoothed: Record
    sequences: list[Record] | None = None
    log_probs: dict[str, list[float]] | None = None  # only with `evaluate.served`

    def figures(self) -> Record:
        others = {*StageRecord.model_fields, "checksum", "log_probs"}
        return self.model_dump(exclude=others, exclude_unset=True)


class NonFinitePredictions(SmoothError):
    """A model predicts NaN. The caller should first look for a damaged weight."""


def is_worse(figures: Mapping[str, Any], rival: Mapping[str, Any] | None = None) -> bool:
    """Whether the export loses over 10% more than no smoothing does, beyond the paired interval.

    With the figures of a `rival` job on the same text, it is compared with that job's export.
    """
    other, variant = (rival, SMOOTHED) if rival else (figures, QUANTIZED)
    excess, width = difference(figures, other, variant, NOISE)
    if width and figures[SMOOTHED]["kl"] < _PLAINLY * other[variant]["kl"]:
        excess -= width
    return bool(excess > _NO_LOSS)


def difference(
    figures: Mapping[str, Any], other: Mapping[str, Any], variant: str, times: float = 1.0
) -> tuple[float, float | None]:
    """The export's KL divergence less so many times another's, and half its paired interval."""
    excess = figures[SMOOTHED]["kl"] - times * other[variant]["kl"]
    pairs = list(zip(figures.get("sequences", ()), other.get("sequences", ()), strict=False))
    if len(pairs) < 2:
        return excess, None
    counts_S = np.array([ours["tokens"] for ours, _ in pairs])
    excess_S = np.array([a[SMOOTHED]["kl"] - times * b[variant]["kl"] for a, b in pairs])
    return excess, half_width(excess_S * counts_S, counts_S)


class Comparison:
    """Scores each variant against the original, a block of positions at a time."""

    def __init__(self, models: Mapping[str, StreamedModel]) -> None:
        """`models` has each variant's last norm and head, the original's first."""
        self._models = models
        self._scores: dict[str, list[np.ndarray]] = {variant: [] for variant in models}

    def add(self, inputs: Batch, states: Mapping[str, State]) -> None:
        """Add one sequence, given what each variant's last layer made of it."""
        ids_T = predicted_ids(inputs)
        scores = {v: torch.zeros(len(ids_T), len(_SUMS), device=ids_T.device) for v in self._models}
        for block in blocks(self._models[ORIGINAL], len(ids_T)):
            next_T = ids_T[block.start + 1 : block.stop + 1]
            for variant, model in self._models.items():
                log_TV, own = predict(model, inputs, states[variant], block), scores[variant][block]
                if variant == ORIGINAL:
                    expected_TV, chance_TV, best_T = log_TV, log_TV.exp(), log_TV.argmax(-1)
                own[:, _POSITIONS] = own[: len(next_T), _PREDICTED] = 1
                own[:, _KL] = (expected_TV - log_TV).mul_(chance_TV).sum(-1)  # Σ p (log p - log q)
                own[: len(next_T), _SURPRISE] = -log_TV.gather(1, next_T[:, None])[:, 0]
                own[:, _SAME] = log_TV.argmax(-1) == best_T
        for variant, own in scores.items():
            own *= counted(inputs)[:, None]
            if not own.isfinite().all():
                raise NonFinitePredictions(f"The {variant} model's predictions are not finite.")
            self._scores[variant].append(own.cpu().double().numpy())

    def log_probs(self, variant: str) -> list[float]:
        """Of each token whose prediction counts, end to end."""
        every = np.concatenate(self._scores[variant])
        surprises = every[every[:, _PREDICTED] > 0, _SURPRISE]
        return [round(-value, 6) for value in surprises.tolist()]

    def figures(self) -> dict[str, Any]:
        """Each variant's figures, their `intervals`, and the figures of each of the `sequences`."""
        sums = {v: np.stack([own.sum(0) for own in some]) for v, some in self._scores.items()}
        sequences = [
            {"tokens": int(row[_POSITIONS])} | {v: _figures(own[index]) for v, own in sums.items()}
            for index, row in enumerate(sums[ORIGINAL])
        ]
        return _with_intervals(sums) | {"sequences": sequences}

    def figures_of(self, masks: Sequence[np.ndarray]) -> dict[str, Any]:
        """The figures and intervals over the predictions of the tokens that the masks mark."""
        sums = {
            variant: np.stack(
                [own[:-1][mask[1:]].sum(0) for own, mask in zip(some, masks, strict=True)]
            )
            for variant, some in self._scores.items()
        }
        marked = sums[ORIGINAL][:, _POSITIONS]
        found = _with_intervals({variant: own[marked > 0] for variant, own in sums.items()})
        return found | {"tokens": int(marked.sum())}


def _figures(sums: np.ndarray) -> dict[str, float]:
    positions, predicted, kl, surprise, same = sums.tolist()
    return {
        "kl": kl / positions,
        "perplexity": bounded_exp(surprise / max(predicted, 1)),
        "top1": same / positions,
    }


def _with_intervals(sums: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`sums` has a row for each sequence. A single sequence gives no interval."""
    found: dict[str, Any] = {variant: _figures(own.sum(0)) for variant, own in sums.items()}
    if len(sums[ORIGINAL]) > 1:
        found["intervals"] = {variant: _intervals(own) for variant, own in sums.items()}
    return found


def _intervals(sums: np.ndarray) -> dict[str, list[float]]:
    positions_S, predicted_S, kl_S, surprise_S, same_S = sums.T
    surprise, width = surprise_S.sum() / predicted_S.sum(), half_width(surprise_S, predicted_S)
    fewest, most = positive_interval(positions_S - same_S, positions_S)  # of the disagreements
    most = most or 3 / positions_S.sum()  # the rule of three, for an event that was never seen
    return {
        "kl": positive_interval(kl_S, positions_S),
        "perplexity": [bounded_exp(max(surprise - width, 0)), bounded_exp(surprise + width)],
        "top1": [max(1 - most, 0), 1 - fewest],
    }


def predicted_ids(inputs: Batch) -> Tensor:
    """The sequence that the logits belong to."""
    return inputs.get("decoder_input_ids", inputs["input_ids"])[0]


def counted(inputs: Batch) -> Tensor:
    """Marks the positions whose predictions count."""
    ids_T = predicted_ids(inputs)
    if PICTURES not in inputs:
        return torch.ones_like(ids_T, dtype=torch.bool)
    return torch.from_numpy(scored(ids_T.cpu().numpy(), inputs[PICTURES])).to(ids_T.device)


def blocks(model: StreamedModel, positions: int) -> list[slice]:
    """Runs of positions whose logits fit in memory."""
    length = max(LOGITS_BLOCK // len(model.model.get_output_embeddings().weight), 1)
    return [slice(start, start + length) for start in range(0, positions, length)]


def predict(model: StreamedModel, inputs: Batch, state: State, block: slice) -> Tensor:
    """The log-probabilities at these positions, from the model's own logits."""
    head = model.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (args[0][:, block],)):
        return model.finish(inputs, state).logits[0].log_softmax(-1)
