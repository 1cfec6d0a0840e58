"""Starts a Ray of our own without the parts that only a dashboard or a cluster needs.

`ray.init` has no switch for them, so this replaces private names while it runs. Where a later Ray
lacks one, it only starts more slowly.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray

from ray_smooth.wrapping import replaced, watched

_UNUSED = ("start_api_server", "start_monitor", "start_log_monitor")
_POLL_SECONDS, _POLLS = 0.02, 250


@contextmanager
def lean_start() -> Iterator[None]:
    private: Any = ray._private
    with ExitStack() as stack:
        with suppress(AttributeError):
            for name in _UNUSED:
                stack.enter_context(replaced(private.node.Node, name, lambda *_, **__: None))
            # As in Ray's minimal install, which spares importing the dashboard's libraries.
            stack.enter_context(
                replaced(private.utils, "get_dashboard_dependency_error", ImportError)
            )
            stack.enter_context(watched(private.services, "get_node", _await_node))
        yield


def _await_node(*address: str, **_: object) -> None:
    """Ray itself looks for its node only once a second."""
    with suppress(Exception):  # Ray's own wait follows, and reports what is wrong
        client = ray._raylet.GcsClient(address=address[0])
        for _poll in range(_POLLS):
            if client.get_all_node_info():
                return
            time.sleep(_POLL_SECONDS)
