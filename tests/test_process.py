import gc
from contextlib import suppress

import pytest

from ray_smooth.process import gc_paused


@pytest.fixture(autouse=True)
def collector():
    gc.unfreeze()  # vLLM may have frozen this process's objects
    yield
    gc.unfreeze()
    gc.enable()


def test_garbage_made_during_a_pause_is_still_collected():
    gc.collect()
    with suppress(KeyError), gc_paused():
        paused, cycle = not gc.isenabled(), []
        cycle.append(cycle)
        del cycle
        raise KeyError
    assert paused
    assert gc.isenabled()
    assert gc.collect() >= 1


@pytest.mark.parametrize("choose", [gc.disable, gc.freeze])
def test_a_programs_own_choice_outlasts_a_pause(choose):
    choose()
    before = gc.isenabled(), gc.get_freeze_count() > 10_000
    with gc_paused():
        pass
    assert (gc.isenabled(), gc.get_freeze_count() > 10_000) == before
