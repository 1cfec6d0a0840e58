"""Gathers what report.html shows, from the files of a run."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from ray_smooth.evaluation.predictions import SMOOTHED
from ray_smooth.plan.site import Site
from ray_smooth.report import plots
from ray_smooth.report.account import account
from ray_smooth.report.evidence import figure
from ray_smooth.report.finished import FinishedRun
from ray_smooth.report.html import page
from ray_smooth.report.plan import scheme_rows, skipped_rows
from ray_smooth.smoothing.results import SavedFolds, load_candidates
from ray_smooth.stats.store import read_column
from ray_smooth.utils.grouping import lists_by_key

Winners = Mapping[str, Mapping[str, Any]]

_PANELS, _WORST, _SKIPPED = 4, 15, 200
_SEQUENCES, _SHOWN_TOKENS, _BLOCKS = 5, 48, 20


def report(run: FinishedRun, summary: Mapping[str, Any], local: bool = True) -> bytes:
    """Unless it is `local`, the report never quotes text, and gives no file's folder."""
    job, search, gate = run.job, run.scales.saved.record, run.gate_errors()
    assert search
    winners = search.sites
    measured = [
        s for s in job.sites if winners[s.name]["loss"] and winners[s.name]["unsmoothed_loss"]
    ]
    worst = sorted(measured, key=lambda site: -winners[site.name]["loss"])[:_WORST]
    places = {layer.name: place for place, layer in enumerate(job.layout.layers)}
    seconds = {name: s["seconds"] for name, s in summary["stages"].items() if not s["reused"]}
    gate_errors = [places[name] for name in gate], [max(e.values()) for e in gate.values()]
    skipped = skipped_rows(job.plan)
    return page(
        "report.html",
        summary=summary,
        lines=[line for line in account(summary) if line[0] != "Report"],
        figure=figure,
        sequences=_worst_sequences(run, local),
        sensitivity=_sensitivity(summary["sensitivity"]) if "sensitivity" in summary else None,
        frontier=_frontier(summary),
        schemes=scheme_rows(run.target.selection),
        channels=_channels(run) if run.stats.is_saved() else None,
        errors=_errors(measured, winners, places) if measured else None,
        alphas=_alphas(run, measured, winners, search.survey),
        coverage=_coverage(run) if "experts" in summary else None,
        worst=[{"site": site.name, **winners[site.name]} for site in worst],
        skipped=skipped[:_SKIPPED],
        more_skipped=max(len(skipped) - _SKIPPED, 0),
        gate=plots.gate(gate_errors, summary["gate"]["tolerance"]) if gate else None,
        times=plots.bars(seconds, "seconds") if seconds else None,
    )


def _worst_sequences(run: FinishedRun, local: bool) -> list[dict[str, Any]]:
    text, record = run.job.held_out, run.evaluation.figures()
    if not (text and record and "sequences" in record):
        return []
    rows = []
    for number, own in enumerate(record["sequences"]):
        place = text.places[number] or f"sequence {number + 1}"
        rows.append(own | {"place": place if local else PurePath(place).name, "number": number})
    worst = sorted(rows, key=lambda row: -row[SMOOTHED]["kl"])[:_SEQUENCES]
    if local and run.job.settings.evaluate.quote:
        for row in worst:  # chats often start alike, so it is their ends that tell them apart
            ids = text.predicted[row["number"]]
            row["end"] = run.job.texts.decode(ids[-_SHOWN_TOKENS:].tolist())
    return worst


def _frontier(summary: Mapping[str, Any]) -> Any:
    points = [point for point in summary.get("target", {}).get("curve") or () if point[1] > 0]
    if not (points and "size" in summary and "quality" in summary):
        return None
    sizes, losses = zip(*points, strict=True)
    export = summary["size"]["bytes"], summary["quality"][SMOOTHED]["kl"]
    return plots.frontier((sizes, losses), export)


def _sensitivity(found: Mapping[str, Any]) -> Any:
    worst = list(found["shares"].items())[:_BLOCKS]
    return plots.bars({block: 100 * share for block, share in worst}, "% of the KL divergence")


def _kind(site: Site) -> str:
    return site.applier if site.expert is None else f"{site.applier} (experts)"


def _channels(run: FinishedRun) -> Any:
    """The site of each kind whose largest channel stands furthest above its median one."""
    absmax = read_column(run.stats.folder, "absmax")

    def spread(site: Site) -> float:
        live = (values := absmax.get(site.taps[-1], np.zeros(1)))[values > 0]
        return float(live.max() / np.median(live)) if live.size else 0.0

    kinds = lists_by_key((_kind(site), site) for site in run.job.sites)
    chosen = sorted((max(sites, key=spread) for sites in kinds.values()), key=spread, reverse=True)
    saved, sides = SavedFolds.open(run.output.scales, run.job.sites), {}
    for site in filter(spread, chosen[:_PANELS]):
        tap = site.taps[-1]
        folds = saved.only([s for s in saved.sites if tap in s.divides]).load()
        sides[site.name] = absmax[tap], folds.shrink(tap, torch.from_numpy(absmax[tap])).numpy()
    return plots.channels(sides) if sides else None


def _errors(sites: Sequence[Site], winners: Winners, places: Mapping[str, int]) -> Any:
    curves = {}
    for kind, some in lists_by_key((_kind(site), site) for site in sites).items():
        layers = lists_by_key((places[site.layer.name], winners[site.name]) for site in some)
        before, after = (
            (list(layers), [fmean(winner[loss] for winner in own) for own in layers.values()])
            for loss in ("unsmoothed_loss", "loss")
        )
        curves[kind] = before, after
    return plots.errors(curves)


def _alphas(
    run: FinishedRun, sites: Sequence[Site], winners: Winners, survey: Sequence[Mapping[str, Any]]
) -> Any:
    """Each applier's median curve: over the sites that tried a grid, or else of its survey."""
    measured = {site.name: site for site in sites}
    losses = {
        name: [
            (row["parameter"], row["loss"]) for row in rows if row["candidate"] in ("none", "alpha")
        ]
        for name, rows in load_candidates(run.output.root).items()
    }
    losses |= {entry["site"]: entry["losses"] for entry in survey}
    on_grid = [n for n, pairs in losses.items() if n in measured and len(pairs) > 2 and pairs[0][1]]
    curves, chosen = {}, {}
    for kind, names in lists_by_key((_kind(measured[name]), name) for name in on_grid).items():
        points = lists_by_key(
            (a, loss / losses[n][0][1]) for n in names for a, loss in losses[n][1:]
        )
        curves[kind] = sorted(points), [median(points[alpha]) for alpha in sorted(points)]
        chosen[kind] = median(winners[n]["loss"] / winners[n]["unsmoothed_loss"] for n in names)
    return plots.alphas(curves, chosen) if curves else None


def _coverage(run: FinishedRun) -> Any:
    tokens = read_column(run.stats.folder, "tokens")
    layers = lists_by_key((tap.layer, tap) for tap in run.job.plan.taps if tap.expert is not None)
    most = max(layer.experts.count for layer in layers if layer.experts)
    tokens_LE = np.full((len(layers), most), np.nan)
    for row, taps in enumerate(layers.values()):
        tokens_LE[row, [tap.expert or 0 for tap in taps]] = [tokens[tap.name] for tap in taps]
    return plots.coverage(tokens_LE, [layer.index for layer in layers])
