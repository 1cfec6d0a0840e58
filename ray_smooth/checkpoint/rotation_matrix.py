"""The orthogonal matrix R of a rotation, for any size."""

import math
from functools import cache

import torch
from torch import Tensor


def rotate(x: Tensor, seed: int) -> Tensor:
    """x R along the last axis, in float64.

    R = D (A ⊗ B), where D holds random signs. A and B are each about √n wide, so a row takes
    2n√n products in place of n².
    """
    signs_C, a_AA, b_BB = _factors(x.shape[-1], seed, x.device)
    x_AB = (x * signs_C).unflatten(-1, (len(a_AA), len(b_BB)))
    return (a_AA @ (x_AB @ b_BB)).flatten(-2)


@cache
def _factors(size: int, seed: int, device: torch.device) -> tuple[Tensor, ...]:
    """A ⊗ B is a Hadamard matrix for the size's power of two ⊗ a Hartley matrix for the rest."""
    power = size & -size
    first = min(power, 1 << (size.bit_length() - 1) // 2)
    random = torch.Generator().manual_seed(seed)
    signs_C = 2 * torch.randint(2, (size,), generator=random, dtype=torch.float64) - 1
    b_BB = torch.kron(_hadamard(power // first), _hartley(size // power))
    return tuple(factor.to(device) for factor in (signs_C, _hadamard(first), b_BB))


def _hadamard(size: int) -> Tensor:
    from compressed_tensors.transform.utils.hadamard import deterministic_hadamard_matrix

    return deterministic_hadamard_matrix(size, torch.float64) / math.sqrt(size)


def _hartley(size: int) -> Tensor:
    """(cos θ + sin θ) / √n, with θ = 2π j k / n."""
    fourier = torch.fft.fft(torch.eye(size, dtype=torch.float64), norm="ortho")
    return fourier.real - fourier.imag
