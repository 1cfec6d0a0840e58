"""Times the default search against a plain grid of 8 alphas, and scores both on other rows."""

import argparse
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.common import SMOL, planned, side_by_side
from ray_smooth.checkpoint.channels import expand, pool
from ray_smooth.corpus.chunks import Chunk
from ray_smooth.engines.transformers_engine import start
from ray_smooth.plan.site import Site
from ray_smooth.smoothing.activations import SearchData
from ray_smooth.smoothing.choose import search_sites
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import FIRST_ROWS, Recorder, Sampling
from ray_smooth.stats.rows import Sample

ROWS = 2048


def rounded(x_RC: Tensor) -> Tensor:
    step = x_RC.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
    return (x_RC / step).round() * step


def error(x_RC: Tensor, w_OC: Tensor, y_RO: Tensor, scale_C: Tensor) -> float:
    return float((rounded(x_RC / scale_C) @ rounded(w_OC * scale_C).T - y_RO).square().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    settings = {"engine": "transformers", "data.path": args.text, "data.samples": 12}
    job = planned(args.model, **settings)
    assert job.corpus
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    engine, taps = start(job.engine().on(device), device), job.plan.taps
    sequences = [ids for chunk in job.corpus.chunks for ids in chunk.streams["source"]]

    def record(some: list) -> tuple[Totals, dict[str, Sample]]:
        chunk, totals = Chunk(0, {"source": some}), Totals(taps, 1, 0.9)
        recorder = Recorder(taps, 1, device, Sampling(FIRST_ROWS, ROWS), chunk.lengths)
        engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        totals.add(0, 0, partial)
        return totals, samples

    (totals, seen), (_, other) = record(sequences[:8]), record(sequences[8:])
    stats = totals.result()
    tensors = {name: job.weights.read(name).to(device) for name in job.shapes}
    data = SearchData(
        {tap.name: tap for tap in taps},
        stats,
        lambda tap, limit: Sample(seen[tap.name].first_RC, seen[tap.name].later_RC[:limit]),
        tensors.__getitem__,
        device,
    )
    scales: dict[str, dict[str, Tensor]] = {"solver": {}, "grid": {}}

    def sides(site: Site, rows: dict[str, Sample]) -> tuple[Tensor, Tensor, Tensor]:
        x_RC = rows[site.taps[0]].later_RC.to(device).float()
        w_OC = torch.cat([tensors[part.tensor] for part in site.sinks]).float()
        return x_RC, w_OC, x_RC @ w_OC.T

    def solver() -> None:
        options = job.settings.search, job.site_schemes
        for result in search_sites(job.plan.applied, data, job.shapes, *options):
            scales["solver"][result.site] = torch.from_numpy(result.scale).to(device)

    def grid() -> None:
        for site in job.sites:
            x_RC, w_OC, y_RO = sides(site, seen)
            tops = torch.from_numpy(stats[site.taps[0]].absmax).to(device), w_OC.abs().amax(0)
            a, w = (
                expand(pool(x, site.ties, "max"), site.ties, len(x)).clamp(min=1e-5) for x in tops
            )
            tried = [a**alpha / w ** (1 - alpha) for alpha in torch.linspace(0.3, 1, 8).tolist()]
            scales["grid"][site.name] = min(tried, key=lambda s: error(x_RC, w_OC, y_RO, s))

    side_by_side({"solver": solver, "grid": grid}, args.rounds)
    losses: dict[str, list[float]] = {name: [] for name in scales}
    for site in job.sites:
        x_RC, w_OC, y_RO = sides(site, other)
        for name, found in scales.items():
            scale_C = expand(found[site.name], site.ties, x_RC.shape[1])
            losses[name].append(error(x_RC, w_OC, y_RO, scale_C) / float(y_RO.square().mean()))
    print(
        ", ".join(f"{name}'s mean loss on other rows: {fmean(x):.3g}" for name, x in losses.items())
    )
    wins = sum(ours < theirs for ours, theirs in zip(*losses.values(), strict=True))
    print(f"The solver's is lower at {wins} of {len(job.sites)} sites.")


if __name__ == "__main__":
    main()
