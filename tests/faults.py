"""Makes things go wrong at chosen points of a run."""

import os
import signal
from collections import Counter

import ray

from ray_smooth.actors import dispatch


def sabotage(monkeypatch, plan):
    """Calls `plan[name]` once, as the task of that name goes out. Returns the tasks' names."""
    take, taken, left = dispatch._Scheduler._take, [], dict(plan)

    def watched(scheduler):
        index = take(scheduler)
        taken.append(scheduler._tasks[index].name)
        left.pop(taken[-1], lambda: None)()
        return index

    monkeypatch.setattr(dispatch._Scheduler, "_take", watched)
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
