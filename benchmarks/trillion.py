"""Plans a job for a trillion parameters, from a checkpoint that has headers and no weights."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from transformers import Qwen3MoeConfig

from benchmarks.hollow import needs, write_hollow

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


def write_model(folder: Path) -> None:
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
    write_hollow(folder, ((f"{name}.weight", "BF16", shape) for name, shape in shapes()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quant", default="nvfp4_experts")
    quant = parser.parse_args().quant
    with tempfile.TemporaryDirectory() as scratch:
        write_model(model := Path(scratch, "model"))
        print(needs(model, {"quant": quant, "engine": "vllm", "engine.tensor_parallel_size": 16}))


if __name__ == "__main__":
    main()
