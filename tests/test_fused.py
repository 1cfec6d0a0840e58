"""The Triton kernel: compiled on a GPU, and under Triton's interpreter elsewhere."""

import itertools
import os
import subprocess
import sys

import torch

from tests.command import ROOT
from tests.device import DEVICE


def check_kernel():
    from ray_smooth.stats.fused import later_columns

    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    for (tokens, width), dtype in itertools.product([(1, 5), (300, 257)], dtypes):
        wider = 300 * torch.randn(tokens, width + 7, generator=torch.Generator().manual_seed(0))
        x = wider.to(DEVICE, dtype)[:, 3:-4]  # as q, k and v are views of one tensor
        first = torch.arange(tokens, device=DEVICE) % 100 == 1

        top, squares = later_columns(x, first)

        assert torch.equal(top, x[~first].abs().amax(0).float())
        torch.testing.assert_close(squares, x[~first].float().square().sum(0), rtol=1e-5, atol=0)
        x[0, 2] = torch.nan
        assert later_columns(x, first)[1].isnan().nonzero().tolist() == [[2]]


def test_the_kernel_gives_each_columns_absmax_and_squares():
    # Triton chooses the interpreter as it is imported, so this needs a process of its own.
    environment = os.environ | {"TRITON_INTERPRET": str(int(DEVICE.type == "cpu"))}
    line = [sys.executable, "-c", "from tests.test_fused import check_kernel; check_kernel()"]
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
