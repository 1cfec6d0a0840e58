"""The functions that the actors wrap, called in this process, for tests that need no cluster."""

import torch

from ray_smooth.checkpoint import writer
from ray_smooth.checkpoint.fold import edits_by_tensor
from ray_smooth.checkpoint.source import find_source
from ray_smooth.config import compose
from ray_smooth.engines.transformers_engine import TransformersEngine
from ray_smooth.job import prepare
from ray_smooth.quality.verify import verify_copies, verify_layer
from ray_smooth.search.choose import scheme_of, search_steps
from ray_smooth.search.inputs import Evidence
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import Recorder, Sampling
from ray_smooth.stats.rows import RowReader, save_rows
from tests.device import DEVICE

SMALL = {"engine": "transformers", "data.samples": 12, "data.length": 128, "calibrate.rows": 256}


def plan(model, config=None, **settings):
    options = compose({"model": model, **SMALL, **settings}, config)
    return prepare(options, find_source(str(model)))


def calibrate(job, folder):
    engine, taps = TransformersEngine(job.engine(), DEVICE), job.plan.taps
    totals = Totals(taps, 1, 0.9)
    for chunk in job.corpus.chunks:
        recorder = Recorder(taps, 1, DEVICE, Sampling(8, 128, expert_rows=64), chunk.lengths)
        engine.run(chunk, recorder)
        partial, samples = recorder.finish()
        totals.add(chunk.number, 0, partial)
        save_rows(folder, chunk.number, 0, samples)
    return totals.result()


def search(job, stats, folder):
    rows = RowReader(folder, range(len(job.corpus.chunks)), 1)
    taps = {tap.name: tap for tap in job.plan.taps}
    evidence = Evidence(taps, stats, rows.read, job.checkpoint.read, DEVICE)
    scheme = scheme_of(job.settings.quant)
    outcomes = search_steps(job.plan.steps, evidence, job.shapes, job.settings.search, scheme)
    return {outcome.site: torch.from_numpy(outcome.scale) for outcome in outcomes}


def write(job, scales, folder, sites=None):
    edits = edits_by_tensor(sites or [step.site for step in job.plan.steps])
    target = writer.create_shards(job.checkpoint, folder)
    for names in writer.pieces(job.checkpoint, 2):
        writer.write_piece(job.checkpoint, target, names, edits, scales)
    writer.copy_files(job.source.folder, folder, job.source.other_files()[0])
    return target


def verify(job, scales, target, sites=None):
    sites = sites or [step.site for step in job.plan.steps]
    untouched = job.shapes.keys() - edits_by_tensor(sites).keys()
    verify_copies(job.checkpoint, target, sorted(untouched))
    for layer in dict.fromkeys(site.layer for site in sites):
        edits = edits_by_tensor(site for site in sites if site.layer == layer)
        verify_layer(layer, job.checkpoint, target, edits, scales, DEVICE)


def smooth(model, folder, config=None, **settings):
    """Writes `folder`/model, and returns the job, its statistics and its scales."""
    job = plan(model, config, **settings)
    stats = calibrate(job, folder / "stats")
    scales = search(job, stats, folder / "stats")
    verify(job, scales, write(job, scales, folder / "model"))
    return job, stats, scales
