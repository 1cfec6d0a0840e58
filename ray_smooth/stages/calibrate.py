"""The calibrate stage: runs the corpus through the model, and saves each tap's statistics."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ray_smooth.corpus.chunks import Corpus, excerpt
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.calibration import Calibration, sampling
from ray_smooth.engines.layerwise import LayerCalibration
from ray_smooth.engines.rank import make_reference
from ray_smooth.engines.reference import Reference
from ray_smooth.errors import SmoothError
from ray_smooth.run.imported import calibration_inputs, rotation_inputs
from ray_smooth.run.job import Job, with_calibrate
from ray_smooth.run.journal import Journal
from ray_smooth.run.output import Output
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.stages.backward import backward_part
from ray_smooth.stages.measuring import evaluation_pool, state_bytes
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Pool, Task, Workers, run_tasks
from ray_smooth.stages.walking import Part, run_walk, saves_every
from ray_smooth.stats.merge import Totals
from ray_smooth.stats.recorder import NonFiniteActivation
from ray_smooth.stats.store import MANIFEST, TEXT, Manifest, damaged_file, save_stats
from ray_smooth.stats.table import Stats, TapStats
from ray_smooth.utils.files import changed_files
from ray_smooth.utils.grouping import lists_by_key
from ray_smooth.utils.notes import note
from ray_smooth.utils.records import StageRecord, digest, remove_unfinished, saved_record
from ray_smooth.utils.upgrade import first_sweep_inputs

log = logging.getLogger(__name__)

_REFERENCE_TOKENS = 512


def fingerprint(job: Job) -> dict[str, Any]:
    """All that the statistics depend on. The engine and its size are not among it."""
    if job.imported:
        return job.imported.inputs
    assert job.corpus
    return {
        "model": job.weights.shards.stamp(),
        "weights": job.weights_digest,
        "data": job.corpus.digest(),
        "engine.dtype": job.dtype,
        "seed": job.settings.seed,
        **calibration_inputs(job.settings),
        **rotation_inputs(job.settings),
    }


def _origin(job: Job, manifest: Manifest | None) -> Origin:
    """A record's unknown weights count as the job's, unless the manifest shows that they differ."""
    shards = job.weights.shards
    differ = (
        manifest is not None
        and manifest.inputs.get("model") == shards.stamp()
        and manifest.weights != shards.sample_digest()
    )
    return Origin(fingerprint(job), presumed=frozenset(() if differ else ["weights"]))


def sweep_folder(job: Job, root: Path) -> Path:
    """Where a sweep keeps this job's statistics, for all the runs that can share them."""
    inputs = fingerprint(job)
    earlier = root / digest([first_sweep_inputs(inputs), job.tap_widths])
    return earlier if earlier.exists() else root / digest([inputs, job.tap_widths])


def with_saved_choices(job: Job, store: Output) -> Job:
    """The job with the saved statistics' values for what it has `chosen`, if nothing else differs.

    Those defaults follow the rounding, and another rounding must need no second calibration.
    If the statistics have been deleted, the scales that were made from them have those values.
    """
    record: StageRecord | None
    record = manifest = saved_record(store.stats.record, Manifest)
    if not manifest and not job.settings.overwrite:
        record = saved_record(store.winners, StageRecord)
    if not (job.corpus and record and isinstance(record.inputs.get("calibrate.rows"), int)):
        return job
    saved = {key: record.inputs.get(f"calibrate.{key}", False) for key in job.chosen}
    kept = replace(job, settings=with_calibrate(job.settings, **saved))
    origin = _origin(kept, manifest)
    if not manifest:  # the search's record has its own inputs too
        origin = replace(origin, inputs={**record.inputs, **origin.inputs})
    if kept.settings == job.settings or origin.changes(record):
        return job
    theirs, ours = kept.settings.calibrate, job.settings.calibrate
    if theirs.sampled_rows < ours.sampled_rows:
        note(
            f"The saved statistics have {theirs.rows:,} rows of each tap, and a fresh run would "
            f"take {ours.rows:,}. To calibrate again, set calibrate.rows={ours.rows} and "
            "overwrite=true."
        )
    if ours.gradients and not theirs.gradients:
        note(
            "The saved statistics have no gradients, with which a fresh run would lose less. To "
            "calibrate again, set calibrate.gradients=true and overwrite=true."
        )
    return kept


class _SavedStatistics(Saved[Manifest]):
    """Statistics serve any job that needs no other taps. Their large rows are seldom checked."""

    def __init__(self, job: Job, folder: Path, checks_rows: bool) -> None:
        origin = _origin(job, saved_record(folder / MANIFEST, Manifest))
        super().__init__(folder / MANIFEST, Manifest, lambda: origin)
        self._job, self._checks_rows = job, checks_rows

    def changes(self) -> str:
        lacks = self.record and not self._job.tap_widths.items() <= self.record.taps.items()
        return super().changes() or ("fewer taps" if lacks else "")

    @cached_property
    def damaged(self) -> Path | None:
        assert self.record
        return damaged_file(self.path.parent, self.record, self._checks_rows)

    @cached_property
    def is_intact(self) -> bool:
        return not self.damaged


class Calibrate(Stage):
    """`store` is the output folder that holds the statistics. A sweep's runs share one."""

    name = "calibrate"
    saved: _SavedStatistics

    def __init__(self, job: Job, store: Output) -> None:
        self._job, self._store = job, store
        given = job.imported.folder if job.imported else None
        self.folder = given or store.stats.folder
        self.saved = _SavedStatistics(job, self.folder, job.settings.overwrite and not given)
        self.messages = 0  # that the reducer got
        if given and self.saved.record and not job.settings.stats_from_other_weights:
            self._refuse_other_weights(self.saved.record)

    def _refuse_other_weights(self, manifest: Manifest) -> None:
        job, theirs = self._job, manifest.inputs.get("weights")
        same = manifest.weights == job.weights.shards.sample_digest()
        if not (same and theirs in (None, job.weights_digest)):
            raise SmoothError(
                f"stats={self.folder} was collected on other weights of the same shape, whose "
                "activations can differ enough to ruin this model. Remove stats= to calibrate, or "
                "set stats_from_other_weights=true."
            )

    def is_wanted(self) -> bool:
        return bool(self._job.plan.taps)

    def is_goal(self) -> bool:
        damaged = self.folder.exists() and self.saved.record is None
        return self.is_wanted() and (self._job.settings.stage == "calibrate" or damaged)

    def conflict(self, runs: bool) -> str | None:
        if not (runs and self.saved.record):
            return None
        if changed := self.saved.changes():
            return (
                f"{self.folder} holds statistics of other settings ({changed}). "
                "To use them as they are, name that folder in stats=."
            ) + self._job.pictures_advice(changed)
        return f"{self.saved.damaged} is missing or damaged, so calibration must run again."

    def run(self, workers: Workers) -> None:
        job = self._job
        manifest = {
            "inputs": self.saved.origin().inputs,
            "weights": job.weights.shards.sample_digest(),
            "taps": job.tap_widths,
        }
        if job.imported and job.imported.stats:
            journal = self._save_imported(job.imported.stats, manifest)
        else:
            journal = self._collect(workers, manifest)
        remove_unfinished(journal.folder / "stats")
        self._store.stats.publish(journal.folder / "stats")
        self.saved.look_again()
        journal.discard()

    def _save_imported(self, stats: Stats, manifest: dict[str, Any]) -> Journal:
        manifest = manifest | {
            "taps": {name: len(tap.absmax) for name, tap in stats.items()},
            "engine": "AngelSlim",
            "ranks": 1,
            "tokens": 0,
            "chunks": 0,
            "row_chunks": [],
            "expert_rows": False,
        }
        journal = self._store.journal("calibrate", manifest, "stats")
        save_stats(journal.folder / "stats", stats, manifest)
        return journal

    def _collect(self, workers: Workers, manifest: dict[str, Any]) -> Journal:
        job, corpus = self._job, self._job.corpus
        assert corpus
        engine = job.engine(workers.device, workers.memory)
        manifest = manifest | {
            "engine": engine.name,
            "ranks": engine.ranks,
            "tokens": corpus.tokens,
            "chunks": len(corpus.chunks),
            "row_chunks": corpus.row_chunks,
            "expert_rows": engine.expert_rows,
        }
        if engine.stream:
            manifest["rows_by_layer"] = True
        journal = self._store.journal("calibrate", manifest, "stats")
        if engine.name == "vllm" and job.layout.derives_vllm:
            engine = replace(engine, reference=self._reference(workers, engine, corpus))
        calibration = Calibration(engine, corpus, job.settings, journal.folder, manifest)
        job.texts.seen.save(calibration.folder / TEXT)
        parts = [self._by_layer(workers, calibration, journal)] if engine.stream else []
        if job.settings.calibrate.gradients:
            parts.append(backward_part(job, engine, workers.device, journal, calibration.folder))
        try:
            if not (engine.stream or (parts and journal.has("collected"))):
                log.info("Loading the model in %s.", engine.name)
                self.messages = workers.collect(calibration)
                journal.mark("collected")
            if parts:
                run_walk(workers, parts)
        except NonFiniteActivation:
            job.weights.require_all_finite()  # a damaged weight is the likelier cause
            raise
        return journal

    def _by_layer(self, workers: Workers, calibration: Calibration, journal: Journal) -> Part:
        """For a model that no device holds. The pool's workers take its layers in turn."""
        job, engine, corpus = self._job, calibration.engine, calibration.corpus
        every, momentum = job.layout.layers, job.settings.calibrate.ema_momentum
        layers = {one.name: one for one in every[: every.index(engine.taps[-1].layer) + 1]}
        taps = lists_by_key((tap.layer.name, tap) for tap in engine.taps)
        chunks = {str(c.number): (c, sampling(job.settings, corpus, c)) for c in corpus.chunks}
        folder, dtype = calibration.folder, engine.on(torch.device(workers.device)).dtype

        def visit(place: str) -> LayerCalibration:
            own = replace(engine, taps=tuple(taps.get(place, ())), gate_up_rows={})
            return LayerCalibration(job.layered, layers[place], own, chunks, momentum, folder)

        def conclude(results: Mapping[str, Any]) -> None:
            stats: dict[str, TapStats] = {}
            for place, result in results.items():
                totals = Totals(taps.get(place, ()), 1, momentum)
                totals.restore({name: x.numpy() for name, x in result["totals"].items()})
                stats |= totals.result()
            files = {
                name: entry for one in results.values() for name, entry in one["files"].items()
            }
            ordered = Stats({tap.name: stats[tap.name] for tap in engine.taps})
            save_stats(folder, ordered, calibration.manifest, files)

        return Part(
            self.name,
            "tokens",  # of which each layer counts for its share
            Pool(job.settings.engine.replicas, job.depth, evaluation_pool(job).memory),
            journal,
            sizes={name: (corpus.tokens + n) // len(layers) for n, name in enumerate(layers)},
            visit=visit,
            conclude=conclude,
            lanes=list(chunks),
            saves_every=saves_every(state_bytes(job, corpus.tokens, dtype), job.layer_bytes),
            stands=lambda _, result: not changed_files(folder, result["files"]),
        )

    def _reference(self, workers: Workers, engine: EngineSpec, corpus: Corpus) -> Reference:
        """What transformers sees in a little text, for vLLM's ranks to compare themselves with."""
        chunk = excerpt(corpus, _REFERENCE_TOKENS, _REFERENCE_TOKENS).chunks[0]
        task = Task("observe with transformers", make_reference, (engine, chunk))
        pool = Pool(1, 1, self._job.worker_memory)
        return run_tasks(workers, [task], pool, label="reference", unit="model")[task.name]
