"""Checkpoints that have headers and no weights, and the plan of a job for one."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path

from ray_smooth import smooth

Header = tuple[str, str, tuple[int, ...]]  # a tensor's name, stored dtype and shape

_BYTES = {"BF16": 2, "F8_E4M3": 1, "F32": 4, "I32": 4, "U8": 1}


def write_hollow(folder: Path, tensors: Iterable[Header]) -> None:
    """Write a sparse file, which takes no room on the disk."""
    header, end = {}, 0
    for name, dtype, shape in tensors:
        start, end = end, end + _BYTES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def needs(model: Path, settings: Mapping[str, object]) -> str:
    """What `stage=plan` says that an export will need, after a million tokens of calibration."""
    data = model.with_name("ids.jsonl")
    data.write_text("".join(json.dumps([n] * 2048) + "\n" for n in range(516)))
    sized = {"stage": "plan", "export": True, "data.samples": 512, "data.length": 2048}
    plan = str(smooth(model, model.with_name("out"), data=data, settings={**sized, **settings}))
    return plan[plan.index("The run will need") :]
