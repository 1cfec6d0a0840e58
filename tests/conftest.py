import functools

import pytest
import torch
from hypothesis import settings

from ray_smooth.config import compose
from tests import tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's tiny model. Tests must not change it."""

    @functools.cache
    def saved(name="llama", dtype="float32", **changes):
        model = tiny.build(name, **changes).to(getattr(torch, dtype))
        return tiny.save(model, tmp_path_factory.mktemp("model"))

    return saved


@pytest.fixture(scope="module")
def cluster():
    """One embedded Ray for the tests of a module."""
    from ray_smooth.actors.cluster import connect

    with connect(compose({"cluster.address": "local"}).cluster):
        yield
