"""Runs a program on vLLM 0.36 and SGLang 1.0.1, which `scripts/test.sh -m matrix` installs.

They have no CPU builds. vLLM gets the kernels of the older one, and Triton's interpreter.
"""

import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.command import ROOT
from tests.serving import LOCAL

_FOLDERS = [ROOT / "tests/guard", *(Path(sys.prefix, name) for name in ("servers", "vision"))]
NEWEST = {
    "PYTHONPATH": ":".join(map(str, _FOLDERS)),
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
}
ALONE = NEWEST | LOCAL  # for a program that is not the product


class Unread(TorchDispatchMode):
    """Finds the tensors of a checkpoint whose values no operation reads."""

    def __init__(self, tensors):
        super().__init__()
        self.tensors = {name: x.clone() for name, x in tensors}
        self._names = {x.untyped_storage().data_ptr(): name for name, x in self.tensors.items()}

    @property
    def names(self):
        return sorted(self._names.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        for x in () if function.is_view else tree_leaves((args, kwargs)):
            if isinstance(x, torch.Tensor):
                self._names.pop(x.untyped_storage().data_ptr(), None)
        return function(*args, **(kwargs or {}))
