"""The Triton kernels: compiled on a GPU, and under Triton's interpreter elsewhere."""

import itertools
import os
import subprocess
import sys
from dataclasses import replace
from operator import itemgetter

import pytest
import torch

from ray_smooth.numbers.formats import FORMATS
from ray_smooth.numbers.steps import Fp8UnderRowScale
from ray_smooth.rounding import gptq
from ray_smooth.rounding.damping import hessian
from ray_smooth.smoothing.problem import Rows
from ray_smooth.utils.patching import replaced
from tests.command import ROOT
from tests.device import DEVICE


def check_columns():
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


def check_gptq():
    """Whole matrices, with ragged blocks and rows, against torch's path."""
    from ray_smooth.rounding import kernel

    forms = [replace(FORMATS[name], columns=16) for name in ("nvfp4", "int4", "int4_asym")]
    forms += [replace(forms[1], steps=Fp8UnderRowScale()), FORMATS["fp8"], FORMATS["int8"]]
    for seed, form in enumerate(forms):
        torch.manual_seed(seed)
        w = torch.randn(2, 70, 48).to(DEVICE)
        x = (torch.randn(2, 200, 6) @ torch.randn(6, 48) + torch.randn(2, 200, 48)).to(DEVICE)
        factors = gptq.Factors.of(*hessian(Rows(x, x.new_ones(2, 200)), x.square().mean(1)))
        grid, found = (
            form.grids(w, w.abs().amax((1, 2)) if seed == 0 else None).map(itemgetter(0)),
            [],
        )
        for rounder in (gptq._round_block, kernel.round_block):
            with replaced(gptq, "_block_rounder", lambda _, rounder=rounder: rounder):
                moved = gptq.compensate(w, grid, factors, form)
                found.append(form.nearest(moved, None, grid))

        expected, levels = (one.levels_OGc for one in found)
        assert (levels != expected).float().mean() < 0.002  # sums in another order may tip a tie
        assert (form.nearest(w, None, grid).levels_OGc != expected).float().mean() > 0.1


def check_that_gptq_compiles():
    """For an H100, which needs no GPU."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    from ray_smooth.rounding import kernel

    for form in (FORMATS["nvfp4"], replace(FORMATS["int4"], steps=Fp8UnderRowScale())):
        constants = kernel.constants(form, 32)
        types = ["*fp32"] * 4 + ["i32"] * 4 + ["constexpr"] * len(constants)
        signature = dict(zip(kernel._kernel.arg_names, types, strict=True))
        built = compile(ASTSource(kernel._kernel, signature, constants), GPUTarget("cuda", 90, 32))
        assert "div.rn" in built.asm["ptx"]


def in_own_process(interpreted, *checks):
    """Triton chooses the interpreter as it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpreted))}
    calls = "; ".join(f"kernels.{check.__name__}()" for check in checks)
    line = [sys.executable, "-c", f"import tests.test_kernels as kernels; {calls}"]
    done = subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_kernels_give_what_torch_does():
    in_own_process(DEVICE.type == "cpu", check_columns, check_gptq)


@pytest.mark.slow
@pytest.mark.matrix
def test_the_kernel_of_gptq_compiles_for_a_gpu():
    in_own_process(False, check_that_gptq_compiles)
