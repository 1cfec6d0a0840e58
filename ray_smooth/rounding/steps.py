"""Searches each group's step, for weights with so few levels that the largest value may be cut."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ray_smooth.numbers.groups import grouped
from ray_smooth.numbers.quantizers import Quantizer, global_scale

_MULTIPLES = [1.07 - 0.043 * n for n in range(11)]  # of absmax / largest, for integers
_NEIGHBOURS = range(-2, 6)  # among the FP8 numbers, which lie about 9% apart
_LARGEST_FP8_CODE = 0x7E
_BLOCK_VALUES = {"cpu": 1 << 17, "cuda": 1 << 26}  # a CPU does best within its cache


def search_steps(
    w_OC: Tensor,
    plain_OG: Tensor,
    energy_C: Tensor,
    quantizer: Quantizer,
    shared_absmax: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The steps near `plain_OG` with the least Σ_j E[x_j²] (w_j - rounded w_j)² in each group.

    Each can be stored exactly: in `dtype`, or in FP8 under the global scale of `shared_absmax`.
    """
    w_OGc, energy_Gc = (grouped(x, quantizer.columns) for x in (w_OC, energy_C))
    rows = max(_BLOCK_VALUES.get(w_OC.device.type, _BLOCK_VALUES["cpu"]) // w_OC.shape[1], 1)
    found = []
    for some_OGc, some_OG in zip(w_OGc.split(rows), plain_OG.split(rows), strict=True):
        best_OG, least_OG = some_OG, torch.full_like(some_OG, torch.inf)
        for step_OG in _candidates(some_OG, quantizer, shared_absmax, dtype):
            step_OG1 = step_OG[..., None]
            rounded_OGc = quantizer.numbers.nearest(some_OGc / step_OG1).mul_(step_OG1)
            error_OG = rounded_OGc.sub_(some_OGc).square_().mul_(energy_Gc).sum(-1)
            best_OG = torch.where(error_OG < least_OG, step_OG, best_OG)
            least_OG = torch.minimum(error_OG, least_OG)
        found.append(best_OG)
    return torch.cat(found)


def _candidates(
    plain_OG: Tensor, quantizer: Quantizer, shared_absmax: Tensor | None, dtype: torch.dtype
) -> Iterator[Tensor]:
    if not quantizer.numbers.global_scale:
        info = torch.finfo(dtype)
        least = max(info.tiny * info.eps, torch.finfo(torch.float32).tiny)
        for multiple in _MULTIPLES:
            yield (plain_OG * multiple).to(dtype).float().clamp_(min=least)
        return
    assert shared_absmax is not None
    scale = global_scale(shared_absmax)
    code_OG = (plain_OG * scale).to(torch.float8_e4m3fn).view(torch.uint8).short()
    for offset in _NEIGHBOURS:
        neighbour_OG = (code_OG + offset).clamp_(1, _LARGEST_FP8_CODE).byte()
        yield neighbour_OG.view(torch.float8_e4m3fn).float() / scale
