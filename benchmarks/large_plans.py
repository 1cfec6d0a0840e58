"""Times `stage=plan` for large models at their real sizes, in the formats that they ship in."""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from benchmarks.hollow import Header, needs, write_hollow
from ray_smooth.modeling.loading import model_class

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
PACKED = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
PACKED |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}}}
KIMI = {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
KIMI |= {
    "model_type": "kimi_k2",
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163_840,
}
QWEN = {"hidden_size": 4096, "num_hidden_layers": 60, "num_attention_heads": 32}
QWEN |= {"num_experts": 512, "num_experts_per_tok": 10, "linear_num_value_heads": 64}
QWEN |= {"moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024}
MXFP4 = {"quant_method": "mxfp4"}
MAVERICK = {"num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False}
# What each config changes in transformers' defaults, and how its weights are stored.
MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any] | None]] = {
    "DeepSeek-V3.2": ("deepseek_v32", {}, FP8),
    "Kimi-K2.5": ("kimi_k25", {"text_config": KIMI, "tie_word_embeddings": False}, PACKED),
    "Qwen3.5-397B-A17B": ("qwen3_5_moe", {"text_config": QWEN}, None),
    "GLM-5": ("glm_moe_dsa", {}, None),
    "gpt-oss-120b": ("gpt_oss", {}, MXFP4),
    "Llama-4-Maverick": ("llama4", {"text_config": MAVERICK}, None),
}


def tensors(config: Any, quantization: dict[str, Any] | None) -> Iterator[Header]:
    with torch.device("meta"):
        model = model_class(config, head=True)(config)
    state = model.state_dict()
    if config.model_type != "qwen3_5_moe":  # which ships with its experts stacked
        state = revert_weight_conversion(model, state)
    for saved, tensor in state.items():
        # Undoing Kimi's renames goes too far: its language model keeps the word "layers".
        name, shape = saved.replace(".model.blocks.", ".model.layers."), tuple(tensor.shape)
        linear = len(shape) == 2 and ".layers." in name
        if quantization is FP8 and linear and not name.endswith((".gate.weight", "s_proj.weight")):
            yield name, "F8_E4M3", shape
            yield f"{name}_scale_inv", "F32", tuple(math.ceil(side / 128) for side in shape)
        elif quantization is PACKED and ".experts." in name:
            yield f"{name}_packed", "I32", (shape[0], shape[1] // 8)
            yield f"{name}_scale", "BF16", (shape[0], shape[1] // 32)
            yield f"{name}_shape", "I32", (2,)
        elif quantization is MXFP4 and len(shape) == 3:
            groups = shape[0], shape[2], shape[1] // 32
            yield f"{name}_blocks", "U8", (*groups, 16)
            yield f"{name}_scales", "U8", groups
        else:
            yield name, "BF16", shape


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, (model_type, changes, quantization) in MODELS.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model")
            config = transformers.AutoConfig.for_model(model_type, dtype="bfloat16", **changes)
            headers = list(tensors(config, quantization))
            if quantization:
                config.get_text_config().quantization_config = quantization
            config.save_pretrained(model)
            write_hollow(model, headers)
            start = time.perf_counter()
            unloadable = {"quant.ignore": ["*.experts"]} if quantization is MXFP4 else {}
            text = needs(model, {"quant": "nvfp4_experts", **unloadable})
            print(
                f"{name}: {len(headers):,} tensors in {time.perf_counter() - start:.0f} s\n{text}"
            )


if __name__ == "__main__":
    main()
