"""Makes things go wrong at chosen points of a run."""

import os
import signal
from collections import Counter

import ray
from safetensors.torch import load, save_file

from ray_smooth.actors import dispatch, relay
from ray_smooth.actors.workers import RayWorkers


def sabotage(monkeypatch, plan):
    """Calls `plan[name]` once, as the task of that name has its turn. Returns the tasks' names."""
    take, finish = dispatch._Scheduler._take, relay._Walk._finish_oldest
    taken, left = [], dict(plan)

    def begin(name):
        taken.append(name)
        left.pop(name, lambda: None)()

    def watched_take(scheduler):
        index = take(scheduler)
        begin(scheduler._tasks[index].name)
        return index

    def watched_finish(walk):
        begin(walk.running[0][0].name)
        finish(walk)

    monkeypatch.setattr(dispatch._Scheduler, "_take", watched_take)
    monkeypatch.setattr(relay._Walk, "_finish_oldest", watched_finish)
    return taken


def kill(kind, how=signal.SIGKILL, count=1):
    def strike():
        living = ray._private.state.actors(actor_state_name="ALIVE").values()
        processes = [actor["Pid"] for actor in living if actor["ActorClassName"] == kind]
        assert processes
        for process in processes[:count]:
            os.kill(process, how)

    return strike


def repeated(taken):
    return [name for name, count in Counter(taken).items() if count > 1]


def spoil_before_serving(monkeypatch, tensor, factor):
    """Multiplies one of the export's tensors, just before vLLM loads it."""
    serve = RayWorkers.serve

    def spoil_first(workers, engine, task):
        if engine.model.name == "quantized":
            path = engine.model / "model.safetensors"
            tensors = load(path.read_bytes())
            save_file(tensors | {tensor: tensors[tensor] * factor}, path, {"format": "pt"})
        return serve(workers, engine, task)

    monkeypatch.setattr(RayWorkers, "serve", spoil_first)
