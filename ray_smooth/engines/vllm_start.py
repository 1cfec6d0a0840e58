"""Starts one rank of a vLLM engine, in this process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm import LLM

from ray_smooth.checkpoint.decoded import is_quantized
from ray_smooth.checkpoint.shards import Shards
from ray_smooth.checkpoint.source import Source
from ray_smooth.checkpoint.writer import copy_files
from ray_smooth.corpus.pictures import Pictures
from ray_smooth.engines.base import EngineSpec
from ray_smooth.engines.vllm_options import llm_environment, llm_options
from ray_smooth.errors import SmoothError
from ray_smooth.modeling.loading import load_config
from ray_smooth.patches import runtime
from ray_smooth.utils.scratch import scratch


def start_llm(
    spec: EngineSpec, device: torch.device, rendezvous: str | None
) -> tuple[LLM, dict[str, Any]]:
    """The engine, and the arguments that it got."""
    runtime.prepare(rendezvous)
    capability = None
    if device.type == "cuda":
        capability, minor = torch.cuda.get_device_capability(int(os.environ.get("LOCAL_RANK", 0)))
        os.environ.update(llm_environment(spec, capability + minor / 10))
    options = llm_options(spec, load_config(spec.model, spec.trusted), capability)
    if isinstance(token := options.pop("hf_token", None), str):  # vLLM logs its arguments
        os.environ["HF_TOKEN"] = token
    # The one token that is generated after the longest prompt is never run.
    os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    with _without_other_weights(spec.model) as folder:
        return LLM(str(folder), **options), options


def as_prompt(ids: np.ndarray, pictures: Pictures | None) -> Any:
    if not pictures:
        return {"prompt_token_ids": ids.tolist()}
    shown = {"image": pictures.images()}
    return {"prompt_token_ids": pictures.unexpanded(ids).tolist(), "multi_modal_data": shown}


def require_same_tokens(output: Any, ids: np.ndarray) -> None:
    """vLLM makes room for pictures by its own code, which must agree with the processor's."""
    if list(output.prompt_token_ids) != ids.tolist():
        raise SmoothError(
            f"vLLM gives a chat with pictures {len(output.prompt_token_ids):,} tokens, which are "
            f"not the {len(ids):,} that the model's processor gives. Use engine=transformers."
        )


@contextmanager
def _without_other_weights(model: Path) -> Iterator[Path]:
    """A folder that has only the weights that we convert. vLLM would load stray ones over them."""
    source = Source(model, None)
    small = [name for name in source.small_files() if not name.endswith(".safetensors")]
    with scratch("model") as folder:
        source.link_into(folder, [*small, *source.shards()])
        if not is_quantized(Shards.open(source)):  # vLLM would believe a config that says so
            (folder / "config.json").unlink()
            copy_files(model, folder, ["config.json"])
        yield folder
