"""Waits for actors' calls, and sorts their failures into those worth a retry and the rest."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from ray_smooth.errors import SmoothError

_POLL_SECONDS, _PULSE_SECONDS = 0.25, 10.0
_TAKEN_PORT = re.compile("address already in use|EADDRINUSE", re.IGNORECASE)
_CUDA_ERROR = re.compile("CUDA (driver )?error|CUBLAS_STATUS|NVIDIA driver", re.IGNORECASE)


class ActorLost(Exception):
    """An actor died or hung. New actors may do the same work."""


class ActorHung(ActorLost):
    """An actor has made no progress for too long."""


class ReducerLost(Exception):
    """The reducer died. The collectors are well, and need a new one."""


def results(
    calls: Sequence[Any],
    timeout: float,
    check: Callable[[], None] = lambda: None,
    pulse: Callable[[], object] = lambda: None,
) -> list[Any]:
    """Wait for the calls, and return their results. The time counts from `pulse`'s last change.

    The first call to fail ends the wait, since its peers may wait for it for ever.
    """
    deadline, pending = time.monotonic() + timeout, list(calls)
    found: dict[Any, Any] = {}
    beat, next_look = None, time.monotonic() + min(_PULSE_SECONDS, timeout / 4)
    while pending:
        check()
        if (now := time.monotonic()) > min(next_look, deadline):
            before, beat, next_look = beat, pulse(), now + min(_PULSE_SECONDS, timeout / 4)
            deadline = deadline if beat == before else now + timeout
        if now > deadline:
            raise ActorHung(f"no progress within {timeout:.0f} s")
        ready, pending = ray.wait(pending, timeout=_POLL_SECONDS)
        found |= {call: _result(call, has_peers=len(calls) > 1) for call in ready}
    return [found[call] for call in calls]


def _result(call: Any, has_peers: bool) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        cause = error.cause
        if not isinstance(cause, SmoothError) and _TAKEN_PORT.search(str(cause)):
            raise ActorLost(_first_line(cause)) from error  # new actors pick another
        if isinstance(cause, RayError):  # an argument went with its worker or its node
            raise ActorLost(_first_line(cause)) from error
        if isinstance(cause, SmoothError | OSError | ReducerLost):
            raise cause from None
        if type(cause).__name__ in ("OutOfMemoryError", "MemoryError"):
            raise SmoothError(
                f"An actor ran out of memory: {cause}\nLower data.length or calibrate.rows, "
                "or spread the model with engine=vllm and engine.tensor_parallel_size. If no "
                "GPU holds one layer, set cluster.device=cpu."
            ) from None
        if _CUDA_ERROR.search(str(cause)):
            raise SmoothError(
                f"A GPU failed: {_first_line(cause)}.\nSuch an error comes back, so it is not "
                "tried again. Check the node and its driver. Finished work is saved."
            ) from error
        if has_peers and isinstance(cause, RuntimeError):  # how a rank learns of a dead peer
            raise ActorLost(_first_line(cause)) from error
        raise
    except RayError as error:
        raise ActorLost(_first_line(error)) from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")
