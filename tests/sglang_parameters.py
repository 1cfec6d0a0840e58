"""Loads exports into SGLang's own model and scheme classes, on a CPU that has no kernels."""

import importlib.abc
import importlib.machinery
import json
import sys
import tempfile
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

import torch

from tests import command, tiny
from tests.newest import ALONE, Unread
from tests.vllm_parameters import Loaded

_ABSENT = ("sgl_kernel", "gguf", "vllm", "flashinfer")
_POISON = 0x5B  # in each byte of a parameter, until it is loaded


def loaded_in_sglang(folders, drafts=()):
    """What it has `Loaded` of each export, or its error, and then of each draft's predictor."""
    cases = [(one, False) for one in folders] + [(one, True) for one in drafts]
    with tempfile.TemporaryDirectory() as scratch:
        program = [sys.executable, "-m", "tests.sglang_parameters"]
        command.succeed(scratch, json.dumps(cases, default=str), command=program, **ALONE)
        found = torch.load(Path(scratch, "found.pt"))
    return [one if isinstance(one, str) else Loaded(*one) for one in found]


class _Kernels(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the libraries that hold SGLang's kernels."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _ABSENT:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _load(folder, is_draft):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader import loader

    config = ModelConfig(folder, is_draft_model=is_draft)
    torch.set_default_dtype(config.dtype)
    schemes = loader._get_quantization_config(config, LoadConfig())
    model = loader._initialize_model(config, LoadConfig(), schemes)
    every = {name: x.data for name, x in model.named_parameters() if x.numel()}
    for x in every.values():
        x.view(-1).view(torch.uint8).fill_(_POISON)
    with Unread(tiny.tensors(Path(folder)).items()) as unread:
        model.load_weights(iter(unread.tensors.items()))
    empty = [n for n, x in every.items() if (x.view(-1).view(torch.uint8) == _POISON).all()]
    modules = {
        name: type(getattr(module, "scheme", None) or getattr(module, "quant_method", "")).__name__
        for name, module in model.named_modules()
    }
    return {n: x for n, x in every.items() if n not in empty}, empty, modules, unread.names


def _at_once(_, function, *args, **kwargs):
    """`Unread` sees only its own thread."""
    future = Future()
    future.set_result(function(*args, **kwargs))
    return future


def _attempt(folder, is_draft):
    try:
        return _load(folder, is_draft)
    except Exception:
        return traceback.format_exc()


def _main(scratch, cases):
    sys.meta_path.insert(0, _Kernels())
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors, schemes
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", device="cuda", disable_shared_experts_fusion=True)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    parallel_state.init_distributed_environment(1, 0, f"file://{scratch}/meeting", 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    schemes.CompressedTensorsW4A4Nvfp4MoE.requires_blackwell = False
    ThreadPoolExecutor.submit = _at_once
    torch.save([_attempt(*case) for case in json.loads(cases)], Path(scratch, "found.pt"))


if __name__ == "__main__":
    _main(*sys.argv[1:])
