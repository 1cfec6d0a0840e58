"""A group of actors that do one task together, in a placement group of their own."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_smooth.actors import placement
from ray_smooth.actors.pulse import Pulse
from ray_smooth.settings.schema import Cluster

Check = Callable[[], None]  # raises once the stage is over


class ActorGroup:
    """One worker, or the ranks of one engine. They start, and are replaced, together."""

    def __init__(
        self, kind: Any, label: str, size: int, each: placement.Resources, cluster: Cluster
    ) -> None:
        self.label, self.cluster = label, cluster
        self.actors: list[Any] = []
        self._kind, self._size, self._each = kind, size, each
        self._group: Any = None
        self.started, self.pulse = 0.0, Pulse()

    def start(self, check: Check) -> None:
        self.started = time.monotonic()
        try:
            self._group, each = placement.reserve(
                self.label, self._size, self._each, self.cluster.wait_seconds, check
            )
            for index in range(self._size):
                actor = self._kind.options(
                    num_cpus=each.cpus,
                    num_gpus=each.gpus,
                    memory=each.memory or None,
                    scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
                )
                # The threads are those first planned, since their number can change the bytes.
                arguments = self.label, self._each.threads, each.device, self.pulse
                self.actors.append(actor.remote(*arguments))
            self.prepare(check)
        except BaseException:
            self.close()
            raise

    def prepare(self, check: Check) -> None:
        """Get new actors ready for their first task."""

    def close(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())
        if self._group:
            remove_placement_group(self._group)
            self._group = None
            self.pulse.close()
