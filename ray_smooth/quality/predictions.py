"""Compares models by their predictions: KL divergence, perplexity and the likeliest token."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ray_smooth.errors import SmoothError
from ray_smooth.modeling.streamed import State, StreamedModel
from ray_smooth.plan.sizes import LOGITS_BLOCK

VARIANTS = ORIGINAL, QUANTIZED, SMOOTHED = "original", "quantized", "smoothed"
NOISE = 1.1  # KL figures within this factor count as equal

Figures = dict[str, dict[str, float]]  # kl, perplexity and top1, by variant


class NonFinitePredictions(SmoothError):
    """A model predicts NaN. The caller should first look for a damaged weight."""


def is_worse(figures: Mapping[str, Any]) -> bool:
    """Whether smoothing has raised the KL divergence by more than noise."""
    return bool(figures[SMOOTHED]["kl"] > NOISE * figures[QUANTIZED]["kl"])


class Comparison:
    """Sums each variant's figures against the original's, a block of positions at a time."""

    def __init__(self, model: StreamedModel, original: StreamedModel) -> None:
        """`original` differs from the other variants' `model` if that is rotated."""
        self._models = dict.fromkeys(VARIANTS, model) | {ORIGINAL: original}
        self._sums = {v: torch.zeros(3, dtype=torch.float64, device=model.device) for v in VARIANTS}
        self._positions = self._predicted = 0
        self._log_probs: dict[str, list[Tensor]] = {variant: [] for variant in VARIANTS}

    def add(self, inputs: Mapping[str, Tensor], states: Mapping[str, State]) -> None:
        """Add one sequence, given what each variant's last layer made of it."""
        ids_T = inputs.get("decoder_input_ids", inputs["input_ids"])[0]
        self._positions += len(ids_T)
        self._predicted += len(ids_T) - 1
        for block in blocks(self._models[ORIGINAL], len(ids_T)):
            next_T = ids_T[block.start + 1 : block.stop + 1]
            for variant, model in self._models.items():
                log_TV = predict(model, inputs, states[variant], block)
                if variant == ORIGINAL:
                    expected_TV, chance_TV, best_T = log_TV, log_TV.exp(), log_TV.argmax(-1)
                kl = (expected_TV - log_TV).mul_(chance_TV).sum(-1).sum()  # Σ p (log p - log q)
                self._log_probs[variant].append(log_TV[: len(next_T)].gather(1, next_T[:, None]))
                surprise = -self._log_probs[variant][-1].sum()
                same = (log_TV.argmax(-1) == best_T).sum()
                self._sums[variant] += torch.stack([kl, surprise, same])

    def log_probs(self, variant: str) -> list[float]:
        """Of each token but a sequence's first, end to end."""
        return [round(value, 6) for value in torch.cat(self._log_probs[variant])[:, 0].tolist()]

    def figures(self) -> Figures:
        found = {}
        for variant, total in self._sums.items():
            kl, surprise, same = total.tolist()
            if not math.isfinite(kl + surprise):
                raise NonFinitePredictions(f"The {variant} model's predictions are not finite.")
            found[variant] = {
                "kl": kl / self._positions,
                "perplexity": math.exp(min(surprise / self._predicted, 700)),
                "top1": same / self._positions,
            }
        return found


def blocks(model: StreamedModel, positions: int) -> list[slice]:
    """Runs of positions whose logits fit in memory."""
    length = max(LOGITS_BLOCK // len(model.model.get_output_embeddings().weight), 1)
    return [slice(start, start + length) for start in range(0, positions, length)]


def predict(
    model: StreamedModel, inputs: Mapping[str, Tensor], state: State, block: slice
) -> Tensor:
    """The log-probabilities at these positions, from the model's own logits."""
    head = model.model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, args: (args[0][:, block],)):
        return model.finish(inputs, state).logits[0].log_softmax(-1)
