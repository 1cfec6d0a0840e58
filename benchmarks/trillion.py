"""Plans a job for a trillion parameters, from a checkpoint that has headers and no weights."""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers import Qwen3MoeConfig

from ray_smooth import smooth

LAYERS, EXPERTS, HIDDEN, EXPERT, HEAD, VOCABULARY = 61, 384, 7168, 2048, 128, 163_840
HEADS, KV_HEADS = 64, 8


def shapes() -> Iterator[tuple[str, tuple[int, ...]]]:
    yield from dict.fromkeys(["model.embed_tokens", "lm_head"], (VOCABULARY, HIDDEN)).items()
    yield "model.norm", (HIDDEN,)
    own = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (HIDDEN,)),
        **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (HEAD,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (KV_HEADS * HEAD, HIDDEN)),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "mlp.gate": (EXPERTS, HIDDEN),
    }
    for expert in range(EXPERTS):
        own |= {f"mlp.experts.{expert}.{name}_proj": (EXPERT, HIDDEN) for name in ("gate", "up")}
        own[f"mlp.experts.{expert}.down_proj"] = HIDDEN, EXPERT
    for layer in range(LAYERS):
        yield from ((f"model.layers.{layer}.{name}", shape) for name, shape in own.items())


def write_hollow(folder: Path) -> None:
    """A bfloat16 checkpoint in a sparse file, which takes no room on the disk."""
    Qwen3MoeConfig(
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        hidden_size=HIDDEN,
        moe_intermediate_size=EXPERT,
        head_dim=HEAD,
        vocab_size=VOCABULARY,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        dtype="bfloat16",
    ).save_pretrained(folder)
    header, end = {}, 0
    for name, shape in shapes():
        start, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quant", default="nvfp4_experts")
    quant = parser.parse_args().quant
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "ids.jsonl")
        write_hollow(model)
        data.write_text("".join(json.dumps([n] * 2048) + "\n" for n in range(516)))
        settings = {"stage": "plan", "quant": quant, "export": True, "engine": "vllm"}
        settings |= {"engine.tensor_parallel_size": 16, "data.samples": 512, "data.length": 2048}
        plan = str(smooth(model, Path(scratch, "out"), data=data, settings=settings))
        print(plan[plan.index("The run will need") :])


if __name__ == "__main__":
    main()
