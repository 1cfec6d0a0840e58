"""Smooths or quantizes a model with llm-compressor, in an environment of its own.

The one argument is a JSON file with "model", "input_ids", "runs" and optionally "dtype" (to load
the model in; "auto" by default). Each run is a `Run`.
"""

import json
import sys
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.quant_args import FP4_E2M1_DATA
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers import Modifier
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform import SpinQuantModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from llmcompressor.pipelines.cache import IntermediatesCache
from transformers import AutoModelForCausalLM, AutoTokenizer

PRESETS = {  # its names for ours
    "int8_dynamic": "W8A8",
    "int8_static": "W8A8",
    "fp8_dynamic": "FP8_DYNAMIC",
    "fp8_static": "FP8",
    "w4a16": "W4A16",
    "w4a8": "W4A8",
    "nvfp4": "NVFP4",
    "nvfp4a16": "NVFP4A16",
    "nvfp4_experts": "NVFP4",
}
WITH_DOWN = [
    [["re:.*q_proj", "re:.*k_proj", "re:.*v_proj"], "re:.*input_layernorm"],
    [["re:.*gate_proj", "re:.*up_proj"], "re:.*post_attention_layernorm"],
    [["re:.*down_proj"], "re:.*up_proj"],
]
# Its default mappings do not know granite's router, which reads the same norm as the experts.
AROUND_EXPERTS = [
    AWQMapping(
        "re:.*post_attention_layernorm$",
        [
            r"re:.*router(\.layer)?$",
            r"re:.*experts\.\d+\.gate_proj$",
            r"re:.*experts\.\d+\.up_proj$",
        ],
    ),
    AWQMapping("re:.*up_proj$", ["re:.*down_proj$"]),
]
# The best observer tried on SmolLM2: about 40% less divergence than the largest value seen gives.
STATIC_INPUTS = QuantizationArgs(
    strategy="tensor", observer="mse", observer_kwargs={"maxshrink": 0.9, "grid": 20, "norm": 2.0}
)


class Run(TypedDict):
    """One checkpoint to write."""

    folder: str
    scheme: NotRequired[str]  # a ray-smooth preset to export; without it, SmoothQuant runs alone
    alpha: NotRequired[float]  # of SmoothQuant, which the 4-bit schemes do not use
    down: NotRequired[bool]  # also smooth down_proj's input, into up_proj
    awq: NotRequired[bool]  # run AWQ before GPTQ for experts too


def round_to_fp4(values: torch.Tensor) -> torch.Tensor:
    """The nearest FP4 values. Their spacing is 0.5 below 2, then 1 below 4, then 2."""
    power = (values.float().view(torch.int32) & 0x7F800000).view(torch.float32)  # exponent only
    spacing = power.clamp_(1, 4).mul_(0.5)
    return (values / spacing).round_().mul_(spacing).clamp_(-6, 6).to(values.dtype)


def speed_up_fp4() -> None:
    """Replaces its rounding to FP4, which takes ten times as long on a CPU for the same values."""
    grid = torch.arange(-64, 65) / 8  # every level, and every tie between two
    values = torch.cat([grid, grid.nextafter(grid + 1), grid.nextafter(grid - 1)])
    if not torch.equal(round_to_fp4(values), FP4_E2M1_DATA.cast_to_fp4(values)):
        sys.exit("compressed-tensors rounds to FP4 differently from round_to_fp4.")
    FP4_E2M1_DATA.cast_to_fp4 = staticmethod(round_to_fp4)


def four_bit_recipe(scheme: str, awq: bool) -> list[Modifier]:
    """AWQ and GPTQ, with searched steps. A mixture of experts gets AWQ only with `awq`."""
    IntermediatesCache.pin_memory = lambda *_, **__: None  # it needs a GPU
    four_bits = preset_name_to_scheme(PRESETS[scheme], ["Linear"])
    four_bits.weights.observer = "nvfp4_expanded_mse"
    if four_bits.weights.type == "int":
        four_bits.weights.observer, four_bits.weights.group_size = "mse", 64
    if scheme == "nvfp4_experts":
        # 11 steps for each group. Its default of 112 takes hours on a CPU.
        four_bits.weights.observer_kwargs = {"grid": 20.0}
        four_bits.targets = [r"re:.*experts\.\d+\.\w+_proj"]
        fp8 = preset_name_to_scheme("FP8_DYNAMIC", [r"re:.*self_attn\.\w_proj"])
        gptq = GPTQModifier(config_groups={"experts": four_bits, "others": fp8})
        return [AWQModifier(mappings=AROUND_EXPERTS), gptq] if awq else [gptq]
    return [AWQModifier(), GPTQModifier(config_groups={"all": four_bits}, ignore=["lm_head"])]


def recipe(run: Run) -> list[Modifier]:
    """The run's modifiers: SmoothQuant, with GPTQ if it names a scheme, and rotation for int8."""
    if "alpha" not in run:
        return four_bit_recipe(run["scheme"], run.get("awq", False))
    mappings = WITH_DOWN if run["down"] else None
    smoothing = SmoothQuantModifier(smoothing_strength=run["alpha"], mappings=mappings)
    if "scheme" not in run:
        return [smoothing]
    # Centering the embeddings is exact for LayerNorm, but changes a model with RMSNorm.
    SpinQuantModifier._center_embeddings = lambda self, model: None
    rotation = SpinQuantModifier(rotations=["R1", "R2"], transform_type="random-hadamard")
    linears = preset_name_to_scheme(PRESETS[run["scheme"]], ["Linear"])
    if run["scheme"] == "int8_static":
        linears.input_activations = STATIC_INPUTS
    rounding = GPTQModifier(config_groups={"all": linears}, ignore=["lm_head"])
    if linears.weights.type == "float":  # rotation raises FP8's loss
        return [smoothing, rounding]
    return [rotation, smoothing, rounding]


def main() -> None:
    request = json.loads(Path(sys.argv[1]).read_text())
    ids, dtype = request["input_ids"], request.get("dtype", "auto")
    dataset = Dataset.from_dict(
        {"input_ids": ids, "attention_mask": [[1] * len(row) for row in ids]}
    )
    for run in request["runs"]:
        # AWQ runs the experts 21 times, so they get only their own tokens, in one batch.
        options = {}
        if run.get("awq"):
            options = {"moe_calibrate_all_experts": False, "batch_size": len(ids)}
            speed_up_fp4()
        torch.manual_seed(0)  # for the rotation's signs
        model = AutoModelForCausalLM.from_pretrained(request["model"], dtype=dtype)
        oneshot(
            model=model,
            processor=AutoTokenizer.from_pretrained(request["model"]),
            dataset=dataset,
            recipe=recipe(run),
            num_calibration_samples=len(ids),
            max_seq_length=len(ids[0]),
            **options,
        )
        model.save_pretrained(run["folder"])


if __name__ == "__main__":
    main()
