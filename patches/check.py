"""Checks that this environment's vLLM has everything that the patches reach for."""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from ray_smooth.errors import SmoothError
from ray_smooth.patches import variables

OLDEST, NEWEST = (0, 32), (0, 36)

_MOE = "vllm.model_executor.layers.fused_moe"
# Each injection point, with the parameters that must lead its signature.
POINTS = {
    "vllm.v1.executor.uniproc_executor:ExecutorWithExternalLauncher._distributed_args": (),
    "vllm.distributed.device_communicators.cpu_communicator:"
    "CpuCommunicator._all_group_ranks_share_shm_group_name": (),
    "vllm.model_executor.layers.attention:Attention.forward": ("query", "key", "value"),
    f"{_MOE}.routed_experts:RoutedExperts.forward_modular": ("x", "topk_weights", "topk_ids"),
    f"{_MOE}.experts.triton_moe:TritonExperts.activation": ("activation", "output", "input"),
}


def findings() -> Iterator[tuple[str, str | None]]:
    """Each thing checked, and what is wrong with it."""
    try:
        import vllm
    except Exception as error:  # a broken build raises anything
        yield "vLLM", f"it cannot be imported ({error}). Install ray-smooth with its vllm extra"
        return
    supported = OLDEST <= Version(vllm.__version__).release[:2] <= NEWEST
    versions = " to ".join(".".join(map(str, version)) for version in (OLDEST, NEWEST))
    yield f"vLLM {vllm.__version__}", None if supported else f"install a version from {versions}"
    for name in (variables.STATISTICS, variables.ROWS):
        yield name, _unregistered(name)
    for point, parameters in POINTS.items():
        yield point, _absent(point, parameters)


def require() -> None:
    if problems := [f"\n  {what}: {problem}" for what, problem in findings() if problem]:
        raise SmoothError(
            f"This vLLM does not fit ray-smooth's patches:{''.join(problems)}\n"
            "Mend that, or use engine=transformers."
        )


def _unregistered(name: str) -> str | None:
    try:
        variables.register()
        variables.enabled(name)
    except (AttributeError, ImportError) as error:
        return f"vLLM's registry of variables did not take it ({error})"
    return None


def _absent(point: str, parameters: tuple[str, ...]) -> str | None:
    try:
        method: Any = pkgutil.resolve_name(point)
    except (AttributeError, ImportError) as error:
        return f"it is missing ({error})"
    found = tuple(inspect.signature(method).parameters)[1 : len(parameters) + 1]
    return None if found == parameters else f"it takes {found}, not {parameters}"


def main() -> None:
    results = list(findings())
    for what, problem in results:
        print(f"FAILED  {what}: {problem}" if problem else f"ok      {what}")
    sys.exit(any(problem for _, problem in results))


if __name__ == "__main__":
    main()
