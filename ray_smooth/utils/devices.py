"""What tensor code needs to know of the device that it runs on."""

from pathlib import Path

import psutil
import torch

CPU = torch.device("cpu")

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def kind_of(device: torch.device) -> str:
    """The key for sizes that suit the device: "cpu", or else "cuda"."""
    return "cpu" if device.type == "cpu" else "cuda"


def memory_of(device: torch.device) -> int:
    """All of its memory, in bytes."""
    if device.type == "cpu":
        limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
        total = int(psutil.virtual_memory().total)
        return min(total, int(limit)) if limit.isdecimal() else total
    return int(torch.get_device_module(device).mem_get_info(device)[1])
