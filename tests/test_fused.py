"""The Triton kernel: compiled on a GPU, and under Triton's interpreter elsewhere."""

import importlib

import pytest
import torch

from tests.device import DEVICE


@pytest.fixture
def later_columns(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return importlib.import_module("ray_smooth.stats.fused").later_columns


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "width"), [(1, 5), (300, 257)])
def test_it_gives_each_columns_absmax_and_squares(tokens, width, dtype, later_columns):
    wider = 300 * torch.randn(tokens, width + 7, generator=torch.Generator().manual_seed(0))
    x = wider.to(DEVICE, dtype)[:, 3:-4]  # as q, k and v are views of one tensor
    first = torch.arange(tokens, device=DEVICE) % 100 == 1

    top, squares = later_columns(x, first)

    assert torch.equal(top, x[~first].abs().amax(0).float())
    torch.testing.assert_close(squares, x[~first].float().square().sum(0), rtol=1e-5, atol=0)


def test_a_nan_reaches_the_result(later_columns):
    x = torch.ones(4, 4, device=DEVICE)
    x[2, 1] = torch.nan
    _, squares = later_columns(x, torch.zeros(4, dtype=torch.bool, device=DEVICE))
    assert squares.isnan().tolist() == [False, True, False, False]
