"""Decodes an export with compressed-tensors' own functions, to see the values that it holds."""

import torch

from ray_smooth.checkpoint.shards import Shards
from ray_smooth.errors import GateError
from ray_smooth.export.config import arguments
from ray_smooth.export.levels import row_sums
from ray_smooth.export.tensors import Lazy, QuantizedModel, in_module
from ray_smooth.gate.verify import verify_written
from ray_smooth.numbers.steps import HEADROOM

_TOLERANCE = 1e-4  # of a row's length


def verify_quantized(written: Shards, model: QuantizedModel, name: str, folded: Lazy) -> None:
    """Raise unless the modules of this tensor hold the bytes and the values that were computed."""
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.quantization.utils import generate_gparam

    for projection in model.projections[name]:
        module, form = projection.module, model.format(projection)
        expected, sums = model.encode(projection, folded)
        stored = {key: written.read(f"{module}.{key}") for key in expected}
        w_OC = dequantize(
            form.packing.unpack(stored),
            stored["weight_scale"].float(),
            args=arguments(model.selection.schemes[module].weights),
            global_scale=stored.get("weight_global_scale"),
        )
        verify_written(written, in_module(module, expected))
        right = bool(((row_sums(w_OC) - sums()).abs() <= _TOLERANCE * w_OC.norm(dim=1)).all())
        if "input_global_scale" in stored:
            top = torch.tensor(HEADROOM * model.ranges[projection.tap])
            right &= torch.allclose(
                stored["input_global_scale"], generate_gparam(-top, top), atol=0
            )
        if not right:
            raise GateError(
                f"The gate failed: compressed-tensors decodes the exported {module} to other "
                "values than were computed."
            )
