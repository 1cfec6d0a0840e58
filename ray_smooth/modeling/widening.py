"""Runs a 16-bit model on a CPU as a GPU would: each product in float32, rounded once."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_PRODUCTS = {
    *("linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm"),
    *("grouped_mm", "_grouped_mm", "scaled_dot_product_attention"),
}


class WideProducts(TorchFunctionMode):
    """Within it, matrix products of 16-bit CPU tensors run in float32.

    Most CPUs have no 16-bit instructions, and torch's emulation is tens of times slower.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") not in _PRODUCTS or not args or not _is_narrow(args[0]):
            return func(*args, **kwargs)
        wide = func(*map(_widened, args), **{name: _widened(x) for name, x in kwargs.items()})
        return wide.to(args[0].dtype)


def _is_narrow(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.dtype in (torch.float16, torch.bfloat16)
    )


def _widened(value: Any) -> Any:
    return value.float() if _is_narrow(value) else value


def narrow_norms(model: nn.Module) -> None:
    """Have a 16-bit model's norms give 16 bits, even where their weights are kept in float32."""

    def narrow(_: nn.Module, args: tuple[Tensor, ...], y: Any) -> Any:
        is_widened = args and isinstance(y, Tensor) and y.itemsize > args[0].itemsize
        return y.to(args[0].dtype) if is_widened else y

    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.register_forward_hook(narrow)
