"""Commands and settings for the user to paste into a shell."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ray_smooth.export.selection import Selection
from ray_smooth.export.serving import most_ranks, serving, shared_experts_differ, vllm_needs
from ray_smooth.modeling.tokenizer import uses_tekken
from ray_smooth.run.job import Job

_HYDRA_SYNTAX = re.compile(r"[\\()\[\]{}:=, \t]")  # in a value, each needs a backslash before it


def with_commands(job: Job, selection: Selection, export: Path) -> dict[str, Any]:
    """What `serving` says, with each server's `command`."""
    found = serving(selection, job.layout.taps, job.config)
    ranks = most_ranks(selection, job.layout.taps, job.settings.engine.tensor_parallel_size)
    if not job.config.is_encoder_decoder:  # vLLM needs a plugin for those
        found["command"] = _vllm_command(job, selection, export, ranks)
    if "refusal" not in found["sglang"]:
        found["sglang"]["command"] = _sglang_command(job, selection, export, ranks)
    return found


def _vllm_command(job: Job, selection: Selection, export: Path, ranks: int) -> str:
    words, needs = ["vllm", "serve", str(export)], vllm_needs(selection)
    if ranks > 1:
        words += ["--tensor-parallel-size", str(ranks)]
    if needs.linear_backend:
        words += ["--linear-backend", needs.linear_backend]
    if needs.linear_backend == "humming":  # which would fall back to unrounded activations
        words.insert(0, "VLLM_STRICT_QUANT_SCHEME=1")
    if needs.dtype:
        words += ["--dtype", needs.dtype]
    if selection.caches:
        words += ["--kv-cache-dtype", "fp8"]
    if uses_tekken(job.source):
        words += ["--tokenizer-mode", "mistral"]
    if job.source.trusted:
        words.append("--trust-remote-code")
    return shlex.join(words)


def _sglang_command(job: Job, selection: Selection, export: Path, ranks: int) -> str:
    words = ["sglang", "serve", "--model-path", str(export)]
    if ranks > 1:
        words += ["--tp-size", str(ranks)]
    if shared_experts_differ(selection):
        words.append("--disable-shared-experts-fusion")
    if selection.caches:
        words += ["--kv-cache-dtype", "fp8_e4m3"]
    if job.source.trusted:
        words.append("--trust-remote-code")
    return shlex.join(words)


def sparing_setting(job: Job, blocks: Iterable[str]) -> str:
    """The run's `quant.ignore`, with these blocks added."""
    patterns = (*job.settings.quant.ignore, *blocks)
    escaped = (_HYDRA_SYNTAX.sub(r"\\\g<0>", pattern) for pattern in patterns)
    return shlex.quote(f"quant.ignore=[{','.join(escaped)}]")
