"""The functions that the actors wrap, called in this process, for tests that need no cluster."""

from dataclasses import replace

import torch
from safetensors.torch import save_file

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.source import find_source
from ray_smooth.config import compose
from ray_smooth.conversion import Conversion
from ray_smooth.engines.transformers_engine import start
from ray_smooth.job import prepare
from ray_smooth.output import Output
from ray_smooth.quality.evaluate import VARIANTS, Evaluation
from ray_smooth.search.choose import scheme_of, search_steps
from ray_smooth.search.inputs import Evidence
from ray_smooth.staging import Staging
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import RowReader, save_rows
from ray_smooth.stats.store import save_stats
from tests.device import DEVICE

SMALL = {"engine": "transformers", "data.samples": 12, "data.length": 128, "calibrate.rows": 256}
SMALL["evaluate.samples"] = 0


def plan(model, config=None, **settings):
    options = compose({"model": model, **SMALL, **settings}, config)
    return prepare(options, find_source(str(model), options.trust_remote_code))


def calibrate(job, folder):
    engine, taps = start(job.engine(), DEVICE), job.plan.taps
    totals = Totals(taps, 1, 0.9)
    for chunk in job.corpus.chunks:
        recorder = Recorder(taps, 1, DEVICE, Sampling(8, 128, expert_rows=64), chunk.lengths)
        engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        totals.add(chunk.number, 0, partial)
        save_rows(folder, chunk.number, 0, samples)
    save_stats(folder, totals.result(), {})
    return totals.result()


def search(job, stats, folder):
    rows = RowReader(folder, range(len(job.corpus.chunks)), 1)
    taps = {tap.name: tap for tap in job.plan.taps}
    evidence = Evidence(taps, stats, rows.read, job.checkpoint.read, DEVICE)
    scheme = scheme_of(job.settings.quant)
    outcomes = search_steps(job.plan.steps, evidence, job.shapes, job.settings.search, scheme)
    return {outcome.site: torch.from_numpy(outcome.scale) for outcome in outcomes}


def save_scales(scales, folder):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(scales, folder / "scales.safetensors", {"format_version": "1"})
    return folder / "scales.safetensors"


def write_pieces(conversion):
    for names in writer.pieces(conversion.source):
        conversion.write(names, DEVICE)
    return conversion


def write(job, scales, folder, sites=None):
    """The shards alone, with these sites in place of the plan's."""
    writer.create_shards(job.checkpoint, folder)
    target = replace(job.checkpoint, folder=folder)
    path = save_scales(scales, folder.parent)
    return write_pieces(Conversion(job.checkpoint, sites or job.sites, path, target))


def verify(conversion):
    for names in writer.pieces(conversion.source):
        conversion.verify_piece(names, DEVICE)
    layers = dict.fromkeys(site.layer for site in conversion.sites)
    return {layer.name: conversion.verify_layer(layer, DEVICE) for layer in layers}


def smooth(model, folder, config=None, **settings):
    """Writes `folder`/model and any export, and returns the job, its statistics and its scales."""
    job, output = plan(model, config, **settings), Output(folder, model)
    stats = calibrate(job, folder / "stats")
    scales = search(job, stats, folder / "stats")
    save_scales(scales, folder)
    wanted = [output.model, *[output.quantized] * job.settings.export]
    staging = Staging(job, output, wanted, folder / "stats")
    staging.publish(verify(write_pieces(staging.conversion())))
    return job, stats, scales


def evaluate(job, folder):
    stage = Evaluation.of(job, folder / "scales.safetensors", folder / "stats")
    return stage.compare({variant: stage.run(variant, DEVICE) for variant in VARIANTS}, DEVICE)
