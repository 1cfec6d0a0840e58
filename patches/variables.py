"""The environment variables that switch the experts' taps."""

import os
from functools import partial

STATISTICS = "VLLM_MOE_COLLECT_SMOOTH_STATS"
ROWS = "VLLM_MOE_COLLECT_ALPHA_SEARCH"


def environment(statistics: bool, rows: bool) -> dict[str, str]:
    return {STATISTICS: str(int(statistics)), ROWS: str(int(statistics and rows))}


def register() -> None:
    """vLLM warns of a VLLM_ variable that its registry lacks, or refuses it."""
    from vllm import envs

    for name in (STATISTICS, ROWS):
        envs.environment_variables.setdefault(name, partial(_is_set, name))


def enabled(name: str) -> bool:
    from vllm import envs

    return bool(getattr(envs, name))


def _is_set(name: str) -> bool:
    return os.environ.get(name, "0").strip().lower() in ("1", "true")
