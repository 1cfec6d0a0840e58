"""Files for unfinished work, in which damage shows."""

import io
import zlib
from pathlib import Path
from typing import Any

import torch

from ray_smooth.utils.records import write_bytes


def keep(path: Path, value: Any) -> None:
    """Save plain values and tensors, with a checksum."""
    torch.save(value, buffer := io.BytesIO())
    buffer.write(zlib.crc32(buffer.getbuffer()).to_bytes(4))
    write_bytes(path, buffer.getbuffer())


def kept(path: Path) -> Any:
    """What `keep` saved, or None if it is missing or damaged."""
    data = memoryview(path.read_bytes() if path.exists() else b"")
    if len(data) <= 4 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:]):
        return None
    return torch.load(io.BytesIO(data[:-4]), weights_only=True)
