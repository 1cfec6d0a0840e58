"""The CPU kernel of the hooks, against the same arithmetic in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ray_smooth.stats import native
from ray_smooth.stats.recorder import NonFiniteActivation, Sampling
from tests.test_stats import record, sequences

DTYPES = [torch.float32, torch.bfloat16]


@given(st.integers(1, 400), st.integers(1, 70), st.sampled_from(DTYPES), st.integers(0, 99))
def test_it_adds_a_slice_of_columns_to_running_vectors_and_to_nothing_else(
    rows, width, dtype, seed
):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, width + 5, generator=random).to(dtype)[:, 2:-3]
    first = torch.rand(rows, generator=random) < 0.2
    held = torch.rand(4, width + 2, generator=random)
    expected = held.double()
    for kind, part in enumerate((x[~first].double(), x[first].double())):
        top, squares = expected[2 * kind : 2 * kind + 2, 1:-1]
        top.copy_(torch.cat([top[None], part.abs()]).amax(0))
        squares += part.square().sum(0)

    assert native.accumulate(x, first, held[:, 1:-1].unbind())
    assert torch.equal(held[::2].double(), expected[::2])
    torch.testing.assert_close(held.double(), expected, rtol=1e-5, atol=0)


def test_the_number_of_threads_does_not_change_the_bytes():
    x = torch.randn(2000, 40, generator=torch.Generator().manual_seed(0))
    before, found = torch.get_num_threads(), torch.zeros(2, 4, 40)
    try:
        for threads, vectors in zip((1, 3), found, strict=True):
            torch.set_num_threads(threads)
            assert native.accumulate(x, torch.arange(2000) == 0, vectors.unbind())
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*found)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("row", [0, 200])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_is_never_lost(dtype, row, value):
    ((ids, x),) = sequences(0, [300])
    x[row, 3] = value
    with pytest.raises(NonFiniteActivation):
        record([[(ids, x.to(dtype))]], Sampling())


def test_a_vector_of_the_wrong_size_is_refused():
    with pytest.raises(ValueError, match="Expected 8 contiguous"):
        native.accumulate(torch.ones(2, 8), torch.ones(2).bool(), torch.zeros(4, 7).unbind())


def test_without_a_compiler_the_statistics_are_the_same(monkeypatch):
    steps = [sequences(0, [200, 1, 90])]
    expected = record(steps, Sampling())[0].vectors[8, 1]
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setattr(native, "_kernel", native._kernel.__wrapped__)

    assert native._kernel() is None
    torch.testing.assert_close(record(steps, Sampling())[0].vectors[8, 1], expected)
