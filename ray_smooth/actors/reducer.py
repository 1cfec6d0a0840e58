"""The reducer actor. It imports no torch, so it starts fast."""

import ray

from ray_smooth.stats.reduction import Reduction


@ray.remote(num_cpus=0)
class Reducer(Reduction):
    def __repr__(self) -> str:
        return "reducer"
