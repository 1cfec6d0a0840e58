"""Decodes an export with compressed-tensors' own functions, to see the values that it holds."""

import torch

from ray_smooth.errors import GateError
from ray_smooth.export.config import arguments
from ray_smooth.export.levels import row_sums
from ray_smooth.export.tensors import Lazy, QuantizedModel
from ray_smooth.numbers.packing import Stored, TensorSpec
from ray_smooth.numbers.steps import HEADROOM
from ray_smooth.plan.site import Projection

_TOLERANCE = 1e-4  # of a row's length


def verify_quantized(
    model: QuantizedModel, projection: Projection, stored: Stored, sums: Lazy
) -> None:
    """Raise unless a module's tensors are as the header describes them, and have these `sums`."""
    from compressed_tensors.compressors import unpack_from_int32
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.quantization import dequantize
    from compressed_tensors.quantization.utils import generate_gparam

    module = projection.module
    if model.describe_module(projection) != {
        k: TensorSpec(x.dtype, tuple(x.shape)) for k, x in stored.items()
    }:
        raise GateError(f"The gate failed: the exported {module} has other tensors than planned.")
    form, steps, zeros = model.format(projection), stored["weight_scale"], None
    if form.zero_point:
        zeros = unpack_from_int32(stored["weight_zero_point"], form.levels.bits, steps.shape, 0)
    w_OC = dequantize(
        form.packing.unpack(stored),
        (decompress_mx_scale(steps) if steps.dtype == torch.uint8 else steps).float(),
        zeros,
        args=arguments(model.selection.schemes[module].weights),
        global_scale=stored.get("weight_global_scale"),
    )
    right = bool(((row_sums(w_OC) - sums()).abs() <= _TOLERANCE * w_OC.norm(dim=1)).all())
    if "input_global_scale" in stored:
        top = torch.tensor(HEADROOM * model.ranges[projection.tap])
        right &= torch.allclose(stored["input_global_scale"], generate_gparam(-top, top), atol=0)
    if not right:
        raise GateError(
            f"The gate failed: compressed-tensors decodes the exported {module} to other "
            "values than were computed."
        )
