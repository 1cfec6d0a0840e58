import itertools

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization import fake_quantize as their_fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from ray_smooth.export.schemes import scheme_of
from ray_smooth.numbers.quantizers import Quantizer, fake_quantize
from ray_smooth.settings.schema import compose, options

TYPES = ["int8", "fp8"]
GRANULARITIES = ["tensor", "token", "channel", "group", "block"]


def matrix(rows, columns):
    random = torch.Generator().manual_seed(rows)
    sizes = torch.randn(rows, 1, generator=random) + torch.randn(columns, generator=random)
    return torch.randn(rows, columns, generator=random) * sizes.exp()


def tiles(shape, granularity):
    height = {"tensor": shape[0], "block": 128}.get(granularity, 1)
    width = 128 if granularity in ("group", "block") else shape[1]
    return height, width


@pytest.mark.parametrize(("kind", "granularity"), list(itertools.product(TYPES, GRANULARITIES)))
def test_it_matches_compressed_tensors(kind, granularity):
    x = matrix(256, 384)
    args = QuantizationArgs(
        num_bits=8,
        type="int" if kind == "int8" else "float",
        strategy=granularity,
        dynamic=granularity == "token",
        group_size=128 if granularity == "group" else None,
        block_structure=[128, 128] if granularity == "block" else None,
    )
    height, width = tiles(x.shape, granularity)
    blocks = x.view(256 // height, height, 384 // width, width)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)

    ours = fake_quantize(x, Quantizer(kind, granularity))

    assert not torch.equal(ours, x)
    torch.testing.assert_close(ours, their_fake_quantize(x, scale, zero, args), rtol=0, atol=0)


def round_tile(tile, kind, top):
    if kind == "int8":
        return (tile / (top / 127.5)).round().clamp(-128, 127) * (top / 127.5)
    levels = (tile / (top / 448)).clamp(-448, 448)
    spacing = 2 ** (levels.abs().log2().floor().clamp(min=-6) - 3)  # 3 bits, and subnormals
    return (levels / spacing).round() * spacing * (top / 448)


@pytest.mark.parametrize(("kind", "granularity"), list(itertools.product(TYPES, GRANULARITIES)))
def test_ragged_groups_in_a_batch_match_the_arithmetic(kind, granularity):
    batch = torch.stack([matrix(130, 300), 50 * matrix(130, 300).flip(0)])
    expected = torch.empty_like(batch)
    height, width = tiles((130, 300), granularity)
    for index, row, column in itertools.product(
        range(2), range(0, 130, height), range(0, 300, width)
    ):
        where = index, slice(row, row + height), slice(column, column + width)
        expected[where] = round_tile(batch[where], kind, batch[where].abs().max())

    torch.testing.assert_close(
        fake_quantize(batch, Quantizer(kind, granularity)), expected, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("kind", TYPES)
def test_a_static_range_clips_and_zeros_stay_zeros(kind):
    x, top = matrix(8, 16), torch.tensor(0.5)
    assert x.abs().max() > top
    torch.testing.assert_close(
        fake_quantize(x, Quantizer(kind, "tensor"), top), round_tile(x, kind, top)
    )
    assert torch.equal(fake_quantize(x * 0, Quantizer(kind, "token")), x * 0)


def test_the_presets_and_an_override():
    def described(**settings):
        scheme = scheme_of(compose(settings).quant)
        return tuple(
            side and f"{side.type} {side.granularity}"
            for side in (scheme.activations, scheme.weights)
        )

    assert {preset: described(quant=preset) for preset in options("quant")} == {
        "int8_dynamic": ("int8 token", "int8 channel"),
        "int8_static": ("int8 tensor", "int8 channel"),
        "fp8_dynamic": ("fp8 token", "fp8 channel"),
        "fp8_static": ("fp8 tensor", "fp8 tensor"),
        "fp8_block": ("fp8 group", "fp8 block"),
        "w4a16": (None, "int4 group"),
        "w4a8": ("int8 token", "int4 group"),
        "nvfp4": ("nvfp4 group", "nvfp4 group"),
        "nvfp4a16": (None, "nvfp4 group"),
        "nvfp4_experts": ("fp8 token", "fp8 channel"),
        "mxfp4": ("mxfp4 group", "mxfp4 group"),
        "mxfp4a16": (None, "mxfp4 group"),
        "mxfp4_experts": ("fp8 token", "fp8 channel"),
        "mxfp8": ("mxfp8 group", "mxfp8 group"),
        "w4a16_asym": (None, "int4_asym group"),
        "w8a16": (None, "int8 group"),
        "w4afp8": ("fp8 token", "int4 group"),
    }
    assert described(**{"quant.weights.granularity": "group"}) == ("int8 token", "int8 group")
