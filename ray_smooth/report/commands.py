"""Commands and settings for the user to paste into a shell."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from ray_smooth.export.selection import Selection
from ray_smooth.export.serving import most_ranks
from ray_smooth.modeling.tokenizer import uses_tekken
from ray_smooth.run.job import Job

_HYDRA_SYNTAX = re.compile(r"[\\()\[\]{}:=, \t]")  # in a value, each needs a backslash before it


def serve_command(job: Job, selection: Selection, export: Path) -> str:
    words = ["vllm", "serve", str(export)]
    ranks = most_ranks(selection, job.layout.taps, job.settings.engine.tensor_parallel_size)
    if ranks > 1:
        words += ["--tensor-parallel-size", str(ranks)]
    if selection.caches:
        words += ["--kv-cache-dtype", "fp8"]
    if uses_tekken(job.source):
        words += ["--tokenizer-mode", "mistral"]
    if job.source.trusted:
        words.append("--trust-remote-code")
    return shlex.join(words)


def sparing_setting(job: Job, blocks: Iterable[str]) -> str:
    """The run's `quant.ignore`, with these blocks added."""
    patterns = (*job.settings.quant.ignore, *blocks)
    escaped = (_HYDRA_SYNTAX.sub(r"\\\g<0>", pattern) for pattern in patterns)
    return shlex.quote(f"quant.ignore=[{','.join(escaped)}]")
