"""What a collector needs from an engine, and the choice between the engines."""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import torch

from ray_smooth.corpus.chunks import Chunk
from ray_smooth.errors import SmoothError
from ray_smooth.plan.site import Layer, Slice, Tap
from ray_smooth.stats.recorder import Recorder

if TYPE_CHECKING:  # a collector has no other need of pydantic
    from ray_smooth.settings.schema import Engine as EngineSettings


@dataclass(frozen=True)
class EngineSpec:
    """All that an actor needs to start its rank of an engine."""

    name: str
    model: Path
    taps: tuple[Tap, ...]
    base: str  # transformers' name for the base model
    dtype: str
    ranks: int
    longest: int  # sequence
    seed: int
    vllm_args: dict[str, Any]
    layers: tuple[Layer, ...]
    # Each observed expert's gate and up rows, for a back end that hides the activation.
    gate_up_rows: Mapping[Layer, Sequence[tuple[Slice, ...]]] = field(default_factory=dict)
    expert_rows: bool = True
    widen: bool = False  # run in float32 on a CPU that would only emulate `dtype`
    stream: bool | None = None  # hold one layer at a time; None: if the model does not fit
    trusted: bool = False  # its remote code

    def on(self, device: torch.device) -> Self:
        """This spec, in the dtype that it runs in on that device."""
        native = torch.cpu._is_avx512_bf16_supported() and self.dtype == "bfloat16"
        slow = device.type == "cpu" and not native
        return replace(self, dtype="float32") if self.widen and slow else self


class Engine(Protocol):
    device: torch.device

    def run(self, chunk: Chunk, recorder: Recorder) -> None: ...


def choose_engine(settings: "EngineSettings", served: bool, preferred: bool) -> str:
    """The name of the engine to use. `served` says whether vLLM can generate with the model.

    `preferred` says whether vLLM is also the default.
    """
    installed = importlib.util.find_spec("vllm") is not None
    needs_vllm = settings.tensor_parallel_size > 1 or bool(settings.vllm_args)
    if settings.name == "transformers" and needs_vllm:
        raise SmoothError(
            "engine=transformers takes no tensor_parallel_size or vllm_args. "
            "Use engine=vllm, or engine.replicas for more speed."
        )
    if settings.name == "vllm" or needs_vllm:
        if not served:
            raise SmoothError(
                "vLLM cannot calibrate this model. Use engine=transformers, on one rank."
            )
        if not installed:
            raise SmoothError(
                "These engine settings need vLLM, which is not installed. "
                "Install ray-smooth with its vllm extra, or use engine=transformers."
            )
        return "vllm"
    by_default = settings.name == "auto" and installed and served and preferred
    return "vllm" if by_default else "transformers"
