"""The GPUs of this machine, as its driver lists them."""

import importlib.util
import shutil
import subprocess
from dataclasses import dataclass

_QUERY = ("nvidia-smi", "--query-gpu=memory.total,name", "--format=csv,noheader,nounits")

# Triton builds its launcher with the machine's C compiler.
HAS_TRITON = bool(importlib.util.find_spec("triton") and any(map(shutil.which, ("gcc", "clang"))))


@dataclass(frozen=True, order=True)
class Gpu:
    memory: int  # in bytes
    name: str


def local_gpus() -> list[Gpu]:
    """Empty without NVIDIA's driver."""
    try:
        listed = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.partition(",") for line in listed.stdout.splitlines())
    return [Gpu(int(size) << 20, name.strip()) for size, _, name in rows if size.isdecimal()]
