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

_RAY: Any = ray
_UNUSED = ("start_monitor", "start_log_monitor")
_POLL_SECONDS, _POLLS = 0.02, 250


@contextmanager
def lean_start() -> Iterator[None]:
    private = _RAY._private
    with ExitStack() as stack:
        with suppress(AttributeError):
            for name in _UNUSED:
                stack.enter_context(replaced(private.node.Node, name, lambda *_, **__: None))
            stack.enter_context(replaced(private.node.Node, "start_api_server", _no_server))
            # Ray would import the libraries of ray[default] to learn that they are installed.
            stack.enter_context(
                replaced(private.utils, "get_dashboard_dependency_error", lambda: None)
            )
            stack.enter_context(watched(private.services, "get_node", _await_node))
        yield


def _no_server(node: Any, **_: object) -> None:
    """Gives it a URL without a host, or the node's agent would log a traceback every second."""
    with suppress(AttributeError, TypeError):
        names = _RAY._private.ray_constants
        node.get_gcs_client().internal_kv_put(
            names.DASHBOARD_ADDRESS.encode(), b"http://", True, names.KV_NAMESPACE_DASHBOARD
        )


def _await_node(*address: str, **_: object) -> None:
    """Ray itself looks for its node only once a second."""
    with suppress(Exception):  # Ray's own wait follows, and reports what is wrong
        client = _RAY._raylet.GcsClient(address=address[0])
        for _poll in range(_POLLS):
            if client.get_all_node_info():
                return
            time.sleep(_POLL_SECONDS)
