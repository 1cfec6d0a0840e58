"""Shows a transformers model a sequence's pictures."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ray_smooth.corpus.pictures import processed
from ray_smooth.modeling.tokenizer import load_processor

PICTURES = "pictures"  # their key in a batch, which then has one sequence


def without_pictures(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: x for name, x in batch.items() if name != PICTURES}


def with_pixels(
    batch: Mapping[str, Any], folder: Path, trusted: bool, dtype: torch.dtype
) -> dict[str, Tensor]:
    """The model's inputs, with what the processor in `folder` makes of the batch's pictures."""
    inputs, ids_1T = without_pictures(batch), batch["input_ids"]
    if pictures := batch.get(PICTURES):
        found = processed(load_processor(folder, trusted), pictures.text, pictures.files)
        for name in found.keys() - {"input_ids", "attention_mask"}:
            x = torch.as_tensor(found[name], device=ids_1T.device)
            if name.endswith("token_type_ids"):  # all that follows the head is text
                x = torch.nn.functional.pad(x, (0, ids_1T.shape[1] - pictures.length))
            inputs[name] = x.to(dtype) if x.is_floating_point() else x
    return inputs
