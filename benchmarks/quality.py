"""Holds the evaluation's claims against slower measurements: intervals, sensitivity and targets."""

import argparse
import json
import random
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import SMOL, SMOOTHING_ALONE, planned
from benchmarks.divergence import Judge, windows
from benchmarks.exports import load_export
from ray_smooth import smooth
from ray_smooth.corpus.chunks import Corpus, make_chunks
from ray_smooth.evaluation.evaluator import Evaluator, batches
from ray_smooth.evaluation.intervals import half_width, positive_interval
from ray_smooth.evaluation.recipes import layer_recipes
from ray_smooth.export import raising
from ray_smooth.export.levels import LevelReader
from ray_smooth.export.served import as_served
from ray_smooth.export.size import stored_bytes
from ray_smooth.modeling.loading import quiet
from ray_smooth.modeling.tokenizer import load_tokenizer
from ray_smooth.smoothing.results import SavedFolds
from ray_smooth.streaming.model import Form
from ray_smooth.streaming.walk import Forward, LoadedLayer, walk

CPU = torch.device("cpu")
CALIBRATION = {"engine": "transformers", "data.samples": 16, "data.length": 512}
W4A16 = {"quant": "w4a16", "quant.group_size": 64, "export": True, "overwrite": True}
DRAWS = 10_000


def intervals(args: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    """How often the interval of a few sequences covers the figure of all 64."""
    own = {"quant": args.scheme, "quant.group_size": 64, "write_model": False} | SMOOTHING_ALONE
    smooth(SMOL, args.folder, settings={**settings, **own, "evaluate.samples": 64})
    record = json.loads((args.folder / "evaluation.json").read_text())
    rows, chance = record["sequences"], np.random.default_rng(0)
    tokens_S = np.array([row["tokens"] for row in rows], float)
    kl_S, top1_S, perplexity_S = (
        np.array([row["smoothed"][name] for row in rows]) for name in ("kl", "top1", "perplexity")
    )

    def covers(means_S: np.ndarray, drawn: np.ndarray, positive: bool) -> bool:
        whole = np.average(means_S, weights=tokens_S)
        sums, counts = (means_S * tokens_S)[drawn], tokens_S[drawn]
        if not positive:
            return abs(sums.sum() / counts.sum() - whole) <= half_width(sums, counts)
        low, high = positive_interval(sums, counts)
        return low <= whole <= high

    print("| sequences | KL divergence | perplexity | top-1 |\n| --- | --- | --- | --- |")
    for size in (4, 8, 16):
        draws = chance.integers(len(rows), size=(DRAWS, size))
        measures = (kl_S, True), (np.log(perplexity_S), False), (1 - top1_S, True)
        shares = [fmean(covers(x, drawn, positive) for drawn in draws) for x, positive in measures]
        print(f"| {size} | {' | '.join(f'{share:.1%}' for share in shares)} |")


@torch.no_grad()
def sensitivity(args: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    """The worst blocks, beside those that leaving each one unquantized in turn finds."""
    own = {**settings, **W4A16, "evaluate.samples": args.samples, "evaluate.sensitivity": True}
    result, job = smooth(SMOL, args.folder, settings=own), planned(SMOL, **own)
    ids_BT = torch.from_numpy(np.stack(job.held_out.predicted)).long()
    original, smoothed = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for folder in (job.source.folder, result.model)
    )
    model, expected = load_export(result.quantized)[0], original(ids_BT).logits.log_softmax(-1)
    layers, inputs = model.model.layers, model(ids_BT, output_hidden_states=True).hidden_states

    def divergence(first: int) -> float:
        """The layers before `first` are as they were, so their outputs are known."""
        with mock.patch.object(model.model, "layers", layers[first:]):
            logits = model(inputs_embeds=inputs[first], use_cache=False).logits
        return float((expected.exp() * (expected - logits.log_softmax(-1))).sum(-1).mean())

    whole, gains, shares = divergence(0), {}, result.summary["sensitivity"]["shares"]
    for block in shares:
        *_, index, name = block.split(".")
        with mock.patch.object(layers[int(index)], name, smoothed.get_submodule(block)):
            gains[block] = whole - divergence(int(index))
    ours, theirs = list(shares), sorted(gains, key=lambda block: -gains[block])
    print("| block | share | gain from leaving it out | its rank |\n| --- | --- | --- | --- |")
    for block in ours[:10]:
        rank = theirs.index(block) + 1
        print(f"| {block} | {shares[block]:.1%} | {gains[block] / whole:.1%} | {rank} |")
    print(f"{len({*ours[:5]} & {*theirs[:5]})} of the five worst agree.")
    print(f"The parts sum to {result.summary['sensitivity']['kl']:.4f} of {whole:.4f}.")
    print(result.summary["stages"])


def target(args: argparse.Namespace, settings: Mapping[str, Any]) -> None:
    """A target's export on other text, beside random choices of as many bytes."""
    own = {**settings, **W4A16, "evaluate.samples": args.samples, "quant.target_kl": args.kl}
    result, job = smooth(SMOL, args.folder, settings=own), planned(SMOL, **own)
    print(result, result.summary["stages"], sep="\n")
    ids_BT = windows(load_tokenizer(job.source), args.test, 8, 512)
    print(Judge(job.source.folder, ids_BT, {"chosen": ids_BT})(result.quantized, static=False))

    def selection(raised: raising.Raised) -> Any:
        return job.ladder.apply(raised)

    def size(raised: raising.Raised) -> int:
        return stored_bytes(selection(raised), job.selection.projections, job.shapes)

    budget = size(json.loads((args.folder / "target.json").read_text())["raised"])
    text = Corpus(make_chunks({"source": list(ids_BT.numpy())}), args.test.name)
    layers, folds = (
        job.layout.layers,
        SavedFolds.open(args.folder / "scales.safetensors", job.sites),
    )
    evaluator = Evaluator(job.layered, text, recipes={})
    original = evaluator.run_original(CPU)
    for seed in range(3):
        units, raised = list(job.selection.units), {}
        random.Random(seed).shuffle(units)
        while size(raised) < budget:
            raised[units.pop()] = raising.EIGHT_BITS
        stats, levels = args.folder / "stats", LevelReader.open(args.folder / "levels")
        levels = levels.only(p.module for p in job.selection.projections if p.unit not in raised)
        recipes = layer_recipes(layers, selection(raised), folds, stats, levels)
        trial, model = replace(evaluator, recipes=recipes), evaluator.model("smoothed", CPU)
        served = Forward(batches(text, CPU), partial(_as_exported, trial))
        walk(model, [served])
        states = {"original": original, "smoothed": [state for _, state in served.states]}
        figures = trial.compare(states, None, False, CPU)
        print(f"random choice {seed}: {figures['smoothed']['kl']:.4f}", flush=True)


def _as_exported(evaluator: Evaluator, layer: LoadedLayer) -> Form:
    return as_served(evaluator.quantized(layer, "smoothed"))


def main() -> None:
    works = {work.__name__: work for work in (intervals, sensitivity, target)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=works)
    parser.add_argument("calibration", type=Path, help="plain text, of which some is held out")
    parser.add_argument("folder", type=Path, help="the run's output_dir, which the works can share")
    parser.add_argument("--scheme", default="w4a16", help="for the intervals")
    parser.add_argument("--samples", type=int, default=4, help="evaluate.samples, for the others")
    parser.add_argument("--kl", type=float, default=0.05, help="the target")
    parser.add_argument("--test", type=Path, help="the other text that the target is judged on")
    args = parser.parse_args()
    with quiet():
        works[args.work](args, CALIBRATION | {"data.path": args.calibration})


if __name__ == "__main__":
    main()
