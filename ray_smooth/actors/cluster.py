"""Joins the user's Ray cluster, or starts and ends one of our own."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
import torch
from ray._private import ray_constants

from ray_smooth.actors.embedded import environment, private_environment
from ray_smooth.config import Cluster
from ray_smooth.errors import SmoothError

log = logging.getLogger(__name__)


@contextmanager
def connect(cluster: Cluster) -> Iterator[Cluster]:
    """Yields the settings, as they apply there. A connection of the caller's is left open."""
    if ray.is_initialized():
        yield cluster
        return
    address = cluster.address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if address == "local":
            log.info("Starting a local Ray.")
            variables = stack.enter_context(private_environment())
            stack.callback(ray.shutdown)
            with environment(variables), _loopback():
                _init(address, include_dashboard=False)
            cluster = _alone(cluster)
        else:
            stack.callback(ray.shutdown)
            _init(address)
        yield cluster


def _alone(cluster: Cluster) -> Cluster:
    """No node will join a Ray of our own, and its actors have this process's build of torch."""
    changes: dict[str, object] = {"wait_seconds": min(cluster.wait_seconds, 15.0)}
    if cluster.device == "auto" and not torch.backends.cuda.is_built():
        changes["device"] = "cpu"
    return cluster.model_copy(update=changes)


def _init(address: str, include_dashboard: bool | None = None) -> None:
    if "://" in address:
        raise SmoothError(
            f"The Ray address {address} is remote, and the driver must run on the cluster. "
            "Use `ray job submit`, or unset RAY_ADDRESS to run here."
        )
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ray.init(
                address,
                include_dashboard=include_dashboard,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise SmoothError(f"Cannot connect to Ray at {address}: {error}") from None


@contextmanager
def _loopback() -> Iterator[None]:
    """Ray reads its variable on import, which is too early for this process."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before
