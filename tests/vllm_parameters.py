"""Loads exports into vLLM's own model and scheme classes, on a CPU that has no kernels for them."""

import importlib
import json
import pkgutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest.mock import MagicMock

import torch

from tests import command
from tests.newest import ALONE, Unread

_PACKAGE = "vllm.model_executor.layers.quantization.compressed_tensors"
_LINEAR = f"{_PACKAGE}.schemes.compressed_tensors_"
_MOE = f"{_PACKAGE}.compressed_tensors_moe.compressed_tensors_moe_"
_KERNEL = MagicMock(__name__="kernel")
_BACK_END = MagicMock(), MagicMock(**{"is_monolithic.return_value": False})
# Only the functions that choose a kernel are replaced.
_CHOICES = {
    (f"{_LINEAR}wNa16", "choose_mp_linear_kernel"): _KERNEL,
    (f"{_LINEAR}wNa8", "choose_mp_linear_kernel"): _KERNEL,
    (f"{_LINEAR}w4a4_nvfp4", "init_nvfp4_linear_kernel"): _KERNEL,
    (f"{_LINEAR}w4a8_fp8", "choose_mp_linear_kernel"): _KERNEL,
    (f"{_LINEAR}w4a4_mxfp4", "init_mxfp4_linear_kernel"): _KERNEL,
    (f"{_LINEAR}w8a8_mxfp8", "init_mxfp8_linear_kernel"): _KERNEL,
    (f"{_LINEAR}w8a8_fp8", "init_fp8_linear_kernel"): _KERNEL,
    (f"{_MOE}w8a8_fp8", "select_fp8_moe_backend"): _BACK_END,
    (f"{_MOE}w8a8_mxfp8", "select_mxfp8_moe_backend"): _BACK_END,
    (f"{_MOE}w4a8_fp8", "select_w4a8_moe_backend"): _BACK_END,
    ("vllm.model_executor.layers.quantization.mxfp4", "select_mxfp4_moe_backend"): _BACK_END,
    (f"{_MOE}wna16", "select_wna16_moe_backend"): _BACK_END,
    (f"{_MOE}w4a8_int8", "select_w4a8_int8_moe_backend"): _BACK_END,
    (f"{_MOE}w4a4_nvfp4", "select_nvfp4_moe_backend"): _BACK_END,
}


class Loaded(NamedTuple):
    filled: dict  # the parameters that got values
    empty: list  # the names of the others
    modules: dict  # each module's name, with that of its scheme or method
    unread: list  # the names of the checkpoint's tensors that went nowhere


def loaded_parameters(folders, classes=None):
    """What vLLM 0.36 has `Loaded` of each export.

    `classes` has, for each, None or the class to build in place of the one that a CPU would get.
    """
    cases = list(zip(map(str, folders), classes or [None] * len(folders), strict=True))
    with tempfile.TemporaryDirectory() as scratch:
        program = [sys.executable, "-m", "tests.vllm_parameters"]
        command.succeed(scratch, json.dumps(cases), command=program, **ALONE)
        return [Loaded(*one) for one in torch.load(Path(scratch, "found.pt"))]


def _load(folder, class_name, scratch):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.distributed import (
        destroy_model_parallel,
        ensure_model_parallel_initialized,
        init_distributed_environment,
    )
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    options = {"enforce_eager": True, "max_model_len": 64}
    if predicts := str(class_name).endswith("MTP"):
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    config = EngineArgs(folder, **options).create_engine_config()
    own = config.speculative_config.draft_model_config if predicts else config.model_config
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{scratch}/meeting", 0, "gloo")
        destroy_model_parallel()  # only a mixture gets a group for its experts
        ensure_model_parallel_initialized(1, 1)
        kind = class_name and pkgutil.resolve_name(class_name)
        model = initialize_model(config, model_class=kind, model_config=own)
        with Unread(get_model_loader(config.load_config).get_all_weights(own, model)) as unread:
            filled = model.load_weights(iter(unread.tensors.items()))
    # The Transformers back end holds some parameters under two names.
    every = {n: x.data for n, x in model.named_parameters(remove_duplicate=False) if x.numel()}
    have = {every[name].data_ptr() for name in filled & every.keys()}
    filled = {name for name, x in every.items() if x.data_ptr() in have}
    modules = {
        name: type(getattr(module, "scheme", None) or getattr(module, "quant_method", "")).__name__
        for name, module in model.named_modules(remove_duplicate=False)
    }
    empty = sorted(every.keys() - filled)
    return {n: every[n] for n in filled & every.keys()}, empty, modules, unread.names


def _allow_sparse_attention():
    """A CPU has no back end for it. The modules around the back end are vLLM's own."""
    attention = importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    usual = attention.get_attn_backend
    back_end = MagicMock(**{"get_name.return_value": "NONE"})
    back_end.get_impl_cls()().configure_mock(supports_dense_mha_prefill=False, dcp_world_size=1)
    attention.get_attn_backend = lambda *a, **k: back_end if k["use_sparse"] else usual(*a, **k)


def _main(scratch, cases):
    _allow_sparse_attention()
    for (module, name), choice in _CHOICES.items():
        owner = importlib.import_module(module)
        assert hasattr(owner, name), (module, name)
        setattr(owner, name, MagicMock(return_value=choice))
    schemes = importlib.import_module(f"{_PACKAGE}.compressed_tensors").CompressedTensorsConfig
    schemes._check_scheme_supported = staticmethod(lambda *_, **__: True)
    # vLLM refuses to build experts without a gate on a CPU.
    settings = importlib.import_module("vllm.model_executor.layers.fused_moe.config")
    settings.current_platform = MagicMock(wraps=settings.current_platform, is_xpu=lambda: True)
    torch.save([_load(*case, scratch) for case in json.loads(cases)], Path(scratch, "found.pt"))


if __name__ == "__main__":
    _main(*sys.argv[1:])
