"""The evaluation as a walk: a worker takes all the models that are compared through one layer."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.corpus.chunks import Corpus, parts
from ray_smooth.evaluation.evaluator import Evaluator, batches
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.export.served import Overflow, as_served, overflow_shares
from ray_smooth.plan import sizes
from ray_smooth.plan.site import Layer
from ray_smooth.streaming.model import AS_STORED
from ray_smooth.streaming.states import State
from ray_smooth.streaming.workspace import Visit, Workspace


@dataclass(frozen=True)
class Run:
    """One variant of the model, on its evaluator's text."""

    evaluator: Evaluator
    variant: str


@dataclass(frozen=True)
class Outputs:
    """What a run made of the text."""

    states: list[State]  # the last layer's output for each sequence
    overflow: dict[str, Any] | None


def lanes(runs: Mapping[str, Run]) -> dict[str, tuple[str, Corpus]]:
    """Each lane's run, and its parcel of the text."""
    return {
        f"{name} {number}": (name, parcel)
        for name, run in runs.items()
        for number, parcel in enumerate(parts(run.evaluator.text, sizes.PARCEL_TOKENS))
    }


def outputs(results: Sequence[Mapping[str, Any]], run: str) -> Outputs:
    """From the results of all the layers' visits."""
    counts = {tap: own for result in results for tap, own in result[run]["overflow"].items()}
    return Outputs(results[-1][run]["states"], overflow_shares(counts))


class LayerEvaluation(Visit):
    def __init__(self, runs: Mapping[str, Run], layer: Layer) -> None:
        own = {id(run.evaluator): run.evaluator.only(layer) for run in runs.values()}
        self._runs = {n: replace(run, evaluator=own[id(run.evaluator)]) for n, run in runs.items()}
        self._layer, self._lanes = layer, lanes(runs)
        self._overflows = {name: Overflow() for name in runs}
        self._last_states: dict[str, list[State]] = {name: [] for name in runs}

    def reads(self) -> Sequence[Shards]:
        found = []
        for run in self._runs.values():
            found.append(run.evaluator.layered(run.variant).weights[self._layer.name].shards)
            if run.variant == SMOOTHED:
                found += run.evaluator.recipes[self._layer].levels.shards()
        return found

    def advance(self, space: Workspace, lane: str, state: list[State] | None) -> list[State]:
        name, text = self._lanes[lane]
        evaluator, variant = self._runs[name].evaluator, self._runs[name].variant
        layer, form = (
            space.loaded(evaluator.layered(variant), self._layer, torch.float32),
            AS_STORED,
        )
        if variant != ORIGINAL:
            form = as_served(evaluator.quantized(layer, variant), self._overflows[name])
        with ExitStack() as stack:
            if self._layer == evaluator.source.layers[0]:
                stack.enter_context(
                    evaluator.with_ends(["embedding", "tower"], variant, layer.model)
                )
            states = layer.pass_on(batches(text, space.device), state, form)
        if self._layer == evaluator.source.layers[-1]:
            self._last_states[name] += states
        return states

    def finish(self, space: Workspace) -> dict[str, Any]:
        return {
            name: {"overflow": self._overflows[name].counts(), "states": self._last_states[name]}
            for name in self._runs
        }
