"""Starts a Ray of our own without the parts that only a dashboard or a cluster needs.

`ray.init` has no switch for them, so this replaces private names while it runs. It leaves a release
of Ray that it was not tested with alone, which then only starts more slowly.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray

from ray_smooth.actors.embedded import environment
from ray_smooth.wrapping import replaced, watched

_RAY: Any = ray
_TESTED = ("2.61.",)
_UNUSED = ("start_api_server", "start_monitor", "start_log_monitor")
_NO_AGENT = (
    # A raylet needs an agent, and dies with it. This one outlives Ctrl-C and ends with its pipe.
    "--dashboard_agent_command=sh -c 'trap \"\" INT; exec cat'",
    "--dashboard_agent_listen_port=-1",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
)
_PIPE = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_POLL_SECONDS, _POLLS = 0.02, 250


@contextmanager
def lean_start() -> Iterator[None]:
    private = _RAY._private
    with ExitStack() as stack:
        if ray.__version__.startswith(_TESTED):
            for name in _UNUSED:
                stack.enter_context(replaced(private.node.Node, name, lambda *_, **__: None))
            stack.enter_context(environment(_PIPE))
            stack.enter_context(watched(private.services, "start_ray_process", _drop_agent))
            # This one imports the libraries of that agent.
            stack.enter_context(
                replaced(private.utils, "get_dashboard_dependency_error", ImportError)
            )
            stack.enter_context(watched(private.services, "get_node", _await_node))
        yield


def _drop_agent(command: list[str], kind: str, **_: object) -> None:
    """The raylet would wait for its dashboard agent's ports. A flag's last value holds."""
    if kind == "raylet":
        command += _NO_AGENT


def _await_node(*address: str, **_: object) -> None:
    """Ray itself looks for its node only once a second."""
    with suppress(Exception):  # Ray's own wait follows, and reports what is wrong
        client = _RAY._raylet.GcsClient(address=address[0])
        for _poll in range(_POLLS):
            if client.get_all_node_info():
                return
            time.sleep(_POLL_SECONDS)
