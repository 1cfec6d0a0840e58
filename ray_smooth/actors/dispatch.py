"""Hands tasks to whichever worker is free, and turns actors' failures into our errors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from ray_smooth.errors import SmoothError

Worker = TypeVar("Worker")
Task = TypeVar("Task")


def dispatch(
    workers: Sequence[Worker], tasks: Iterable[Task], submit: Callable[[Worker, Task], list[Any]]
) -> Iterator[tuple[Task, Any]]:
    """Yields each task as it ends, with its first call's result.

    A worker may be several actors. The first of them to fail ends the stage, since its peers
    would wait for it for ever.
    """
    waiting, idle = deque(tasks), deque(workers)
    running: dict[Any, tuple[Worker, Task, list[Any]]] = {}
    while waiting or running:
        while waiting and idle:
            worker, task = idle.popleft(), waiting.popleft()
            calls = submit(worker, task)
            running |= dict.fromkeys(calls, (worker, task, calls))
        (done,), _ = ray.wait(list(running))
        get(done)
        worker, task, calls = running.pop(done)
        if not any(call in running for call in calls):
            idle.append(worker)
            yield task, get(calls[0])


def get(calls: Any) -> Any:
    try:
        return ray.get(calls)
    except RayTaskError as error:
        if isinstance(error.cause, SmoothError | OSError):
            raise error.cause from None
        if type(error.cause).__name__ in ("OutOfMemoryError", "MemoryError"):
            raise SmoothError(
                f"An actor ran out of memory: {error.cause}\nLower data.length or calibrate.rows, "
                "or spread the model with engine=vllm and engine.tensor_parallel_size."
            ) from None
        raise
    except RayError as error:
        raise SmoothError(
            f"A Ray actor was lost. The same command goes on from the last saved stage.\n{error}"
        ) from None
