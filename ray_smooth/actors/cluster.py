"""Joins the user's Ray cluster, or starts and ends one of our own."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import ray
import torch
from ray._private import ray_constants

from ray_smooth.actors.embedded import environment, private_environment
from ray_smooth.errors import SmoothError
from ray_smooth.settings.schema import Cluster
from ray_smooth.utils.patching import replaced

log = logging.getLogger(__name__)


@contextmanager
def connect(cluster: Cluster) -> Iterator[Callable[[Cluster], Cluster]]:
    """Connect to Ray, and yield a function that adapts the settings to it.

    A connection that the caller had made is left open.
    """
    if ray.is_initialized():
        yield lambda settings: settings
        return
    address = address_of(cluster)
    with ExitStack() as stack:
        if address == "local":
            log.info("Starting a local Ray.")
            variables = stack.enter_context(private_environment())
            stack.callback(ray.shutdown)
            with environment(variables), _loopback():
                url = _init(address, include_dashboard=cluster.dashboard)
            if cluster.dashboard:
                log.info("Dashboard: http://%s (its token is in ~/.ray/auth_token)", url)
        else:
            stack.callback(ray.shutdown)
            _init(address)
        yield _alone if address == "local" else lambda settings: settings


def address_of(cluster: Cluster) -> str:
    return cluster.address or os.environ.get("RAY_ADDRESS") or "local"


def _alone(cluster: Cluster) -> Cluster:
    """Adapt the settings to a Ray of our own. No node will join it, and it has our torch."""
    changes: dict[str, object] = {"wait_seconds": min(cluster.wait_seconds, 15.0)}
    if cluster.device == "auto" and not torch.backends.cuda.is_built():
        changes["device"] = "cpu"
    return cluster.model_copy(update=changes)


def _init(address: str, include_dashboard: bool | None = None) -> str | None:
    """Start or join Ray, and return the dashboard's address."""
    if "://" in address:
        raise SmoothError(
            f"The Ray address {address} is remote, and the driver must run on the cluster. "
            "Use `ray job submit`, or unset RAY_ADDRESS to run here."
        )
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return ray.init(
                address,
                include_dashboard=include_dashboard,
                logging_level=logging.ERROR,
                log_to_driver=False,
            ).dashboard_url
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise SmoothError(f"Cannot connect to Ray at {address}: {error}") from None


def _loopback() -> AbstractContextManager[None]:
    """Keep Ray on 127.0.0.1. It reads the variable for that on import, which is too early."""
    return replaced(ray_constants, "ENABLE_RAY_CLUSTER", False)
