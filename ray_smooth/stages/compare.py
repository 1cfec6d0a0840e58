"""The compare stage: scores other quantized forms of the model, on the evaluation's text."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.weights import Weights
from ray_smooth.evaluation.evaluator import Evaluator
from ray_smooth.evaluation.layerwise import Outputs, Run
from ray_smooth.evaluation.predictions import ORIGINAL, SMOOTHED
from ray_smooth.evaluation.recipes import StoredRecipe
from ray_smooth.export.declared import declared_ranges
from ray_smooth.run.job import Job, fetched_weights
from ray_smooth.run.output import Output
from ray_smooth.run.rivals import Rival
from ray_smooth.run.saved import Origin, Saved
from ray_smooth.stages.evaluate import Evaluate
from ray_smooth.stages.measuring import evaluation_pool, running
from ray_smooth.stages.stage import Stage
from ray_smooth.stages.tasks import Task, Workers, run_tasks
from ray_smooth.stages.walking import run_walk
from ray_smooth.streaming.layered import LayeredModel
from ray_smooth.streaming.states import State
from ray_smooth.utils.packed import Packed
from ray_smooth.utils.records import Record, StageRecord, digest, file_digest


class ComparedRecord(StageRecord):
    # By a digest of each form's files. Its figures are under `smoothed`, as the export's are.
    figures: dict[str, Record]


class Compare(Stage):
    name = "compare"
    saved: Saved[ComparedRecord]

    def __init__(self, job: Job, output: Output, evaluation: Evaluate) -> None:
        self._job, self._output, self._evaluation = job, output, evaluation
        self.saved = Saved(output.compared, ComparedRecord, self._origin)

    def figures(self) -> dict[str, Record]:
        """Those that are saved, by the names that the user gave, each with its `bytes`."""
        known = self._known()
        return {
            name: known[key] | {"bytes": self._weights[name].shards.stored_size()}
            for name, key in self._keys.items()
            if key in known
        }

    def is_wanted(self) -> bool:
        return bool(self._job.rivals)

    def is_saved(self) -> bool:
        return self._known().keys() >= set(self._keys.values())

    def run(self, workers: Workers) -> None:
        for rival in self._job.rivals:
            if (key := self._keys[rival.name]) not in (known := self._known()):
                self.saved.save({"figures": known | {key: self._score(workers, rival)}})

    def _score(self, workers: Workers, rival: Rival) -> Record:
        job, evaluator = self._job, self._evaluator(rival)
        baselines, key = self._evaluation.baselines, self._evaluation.original_key
        if key not in baselines:
            alone = Evaluator(evaluator.layered(ORIGINAL), evaluator.text, {})
            baselines[key] = self._last_states(workers, Run(alone, ORIGINAL), key)
        states = self._last_states(workers, Run(evaluator, SMOOTHED), self._keys[rival.name])
        arguments = {ORIGINAL: baselines[key], SMOOTHED: states}, job.texts.answers(), False
        task = Task("compare predictions", evaluator.compare, arguments)
        found = run_tasks(workers, [task], evaluation_pool(job), label=self.name, unit="models")
        return found[task.name]

    def _last_states(self, workers: Workers, run: Run, key: str) -> list[State]:
        inputs = self._origin().record() | {"model": key, "device": workers.device}
        journal, ran = self._output.journal(self.name, inputs), dict[str, Outputs]()
        run_walk(workers, [running(self.name, self._job, journal, {key: run}, ran.update)])
        return ran[key].states

    def _evaluator(self, rival: Rival) -> Evaluator:
        job, selection, layers = self._job, rival.selection, rival.layout.layers
        assert job.held_out
        ranges = declared_ranges(selection, Shards.open(rival.source))
        parts = selection.by_layer(layers).items()
        layered = LayeredModel.of(self._weights[rival.name], layers, job.base, head=True)
        return Evaluator(
            replace(layered, processor=job.source.folder),  # which has made the text's tokens
            job.held_out,
            Packed({layer: StoredRecipe.of(own, ranges) for layer, own in parts}),
            unrotated=job.layered_unrotated or job.layered,
            ends=StoredRecipe.of(selection.ends(), ranges),
        )

    def _known(self) -> dict[str, Record]:
        record = self.saved.load()
        return dict(record.figures) if record else {}

    def _origin(self) -> Origin:
        original, text = self._job.original.shards, self._job.held_out
        return Origin({"model": original.stamp(), "evaluate": text and text.digest()})

    @cached_property
    def _weights(self) -> Mapping[str, Weights]:
        return {one.name: fetched_weights(one.source, one.layout) for one in self._job.rivals}

    @cached_property
    def _keys(self) -> Mapping[str, str]:
        def key(weights: Weights) -> str:
            config, shards = file_digest(weights.folder / "config.json"), weights.shards
            return digest([config, shards.stamp(), shards.content_digest()])

        return {name: key(weights) for name, weights in self._weights.items()}
