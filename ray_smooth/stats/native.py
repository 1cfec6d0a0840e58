"""A tap's running vectors in one pass on a CPU, where the machine has gcc.

torch has no reduction that widens or squares as it reads, and `torch.compile` takes many seconds.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_BLOCK_ROWS = 128
_FLAGS = ["-O3", "-march=native", "-ffp-contract=off", "-fopenmp", "-shared", "-fPIC"]


def accumulate(x_TC: Tensor, first_T: Tensor, vectors: Sequence[Tensor]) -> bool:
    """Update the absmax and the sum of squares of the later rows, and then those of the first.

    Returns False, with nothing done, for tensors that it cannot read.
    """
    plain = type(x_TC) is Tensor and x_TC.is_cpu and x_TC.stride(1) == 1
    if not (plain and x_TC.dtype in (torch.float32, torch.bfloat16) and (kernel := _kernel())):
        return False
    tokens, width = x_TC.shape
    _require(first_T, torch.bool, tokens)
    for vector_C in vectors:
        _require(vector_C, torch.float32, width)
    blocks_B4C = vectors[0].new_empty(-(-tokens // _BLOCK_ROWS), 4, width)
    sizes = tokens, width, x_TC.stride(0), x_TC.itemsize, _BLOCK_ROWS, torch.get_num_threads()
    kernel(*sizes, *(x.data_ptr() for x in (x_TC, first_T, blocks_B4C, *vectors)))
    return True


def _require(x: Tensor, dtype: torch.dtype, size: int) -> None:
    if not (x.is_cpu and x.dtype == dtype and x.shape == (size,) and x.is_contiguous()):
        raise ValueError(f"Expected {size} contiguous {dtype} on the CPU, and got {x!r}.")


@cache
def _kernel() -> Callable[..., None] | None:
    """Built in each process, since the nodes that share a cache may have different CPUs."""
    try:
        with tempfile.TemporaryDirectory(prefix="ray-smooth-") as folder:
            library = f"{folder}/native.so"
            line = ["gcc", *_FLAGS, str(Path(__file__).with_suffix(".c")), "-o", library]
            subprocess.run(line, check=True, capture_output=True)
            kernel = ctypes.CDLL(library).accumulate
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_int64] * 6 + [ctypes.c_void_p] * 7, None
    return kernel
