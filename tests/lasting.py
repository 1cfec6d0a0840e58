"""Real vLLM ranks that outlive a calibration. Importing vLLM takes longer than a tiny model."""

import os
import tempfile
from pathlib import Path

import ray

from ray_smooth.actors.collector import engine_environment
from ray_smooth.engines.rank import Rank
from ray_smooth.engines.server import Server
from ray_smooth.patches.variables import environment
from ray_smooth.stages.tasks import run_chunks
from ray_smooth.stats.reduction import Reduction
from tests.stages import InProcess


@ray.remote(num_cpus=0)
class _Actor:
    def start(self, spec, number, folder, kind=Rank):
        place = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": spec.ranks}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(
            engine_environment(spec, "127.0.0.1", "lasting") | environment(True, True)
        )
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # they meet in a file
        if hasattr(self, "rank"):
            from vllm.distributed import cleanup_dist_env_and_memory
            from vllm.model_executor.layers import rotary_embedding

            del self.rank
            cleanup_dist_env_and_memory()
            rotary_embedding._ROPE_DICT.clear()
        self.rank = kind(spec, number, "cpu", 1, folder, f"{folder.parent}/meeting")

    def run(self, task):
        return task.function(self.rank, *task.args)


class LastingRanks(InProcess):
    """`Workers` whose calibrations and servers all run on the same actors, until one fails."""

    def __init__(self):
        super().__init__()
        self._actors = []

    def collect(self, calibration):
        try:
            return self._collect(calibration)
        except BaseException:
            self.close()
            raise

    def serve(self, engine, task):
        assert engine.ranks == 1
        self._actors = self._actors or [_Actor.remote()]
        (actor,) = self._actors
        try:
            with tempfile.TemporaryDirectory() as scratch:
                ray.get(actor.start.remote(engine, 0, Path(scratch, "none"), Server), timeout=600)
                return ray.get(actor.run.remote(task), timeout=600)
        except BaseException:
            self.close()
            raise

    def close(self):
        while self._actors:
            ray.kill(self._actors.pop())

    def _collect(self, calibration):
        spec, folder = calibration.engine, calibration.folder
        self._actors = self._actors or [_Actor.remote() for _ in range(spec.ranks)]
        ray.get([a.start.remote(spec, n, folder) for n, a in enumerate(self._actors)], timeout=600)
        reduction = Reduction(*calibration.reduction_arguments)

        def execute(tasks, done):
            for task in tasks:
                messages = ray.get([actor.run.remote(task) for actor in self._actors], timeout=600)
                for number, message in enumerate(messages):
                    reduction.add(task.args[0].number, number, message)
                done(task, None)

        run_chunks(self, calibration, reduction.resume(), execute)
        return reduction.save(folder, calibration.manifest)
