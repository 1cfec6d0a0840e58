"""The encoder-decoders from fairseq: M2M-100 and NLLB, mBART, and BART, which is post-norm."""

from typing import Any

from ray_smooth.plan.blocks import MLP, POST_NORM, Architecture, Attention, Block, NoNorm, Stack
from ray_smooth.plan.parts import Linear, Norm
from ray_smooth.plan.residual import CENTRED


def attention(module: str, heads: int, no_norm: NoNorm | None) -> Attention:
    q, k, v, o = (Linear(f"{module}.{name}_proj") for name in ("q", "k", "v", "out"))
    return Attention(
        module=module,
        norm=no_norm or Norm(f"{module}_layer_norm"),
        q=q,
        k=k,
        v=v,
        o=o,
        heads=heads,
        kv_heads=heads,
        cross=module == "encoder_attn",
    )


def mlp(activation: str, no_norm: NoNorm | None) -> MLP:
    norm = no_norm or Norm("final_layer_norm")
    return MLP(module="", norm=norm, up=Linear("fc1"), down=Linear("fc2"), activation=activation)


def _blocks(config: Any, heads: int, attentions: list[str]) -> list[Block]:
    no_norm = POST_NORM if config.model_type == "bart" else None
    return [
        *(attention(name, heads, no_norm) for name in attentions),
        mlp(config.activation_function, no_norm),
    ]


def encoder(config: Any, index: int) -> list[Block]:
    return _blocks(config, config.encoder_attention_heads, ["self_attn"])


def decoder(config: Any, index: int) -> list[Block]:
    return _blocks(config, config.decoder_attention_heads, ["self_attn", "encoder_attn"])


ARCHITECTURE = Architecture(
    model_types=["m2m_100", "mbart", "bart"],
    stacks=[
        Stack("encoder.layers", encoder, depth="encoder_layers"),
        Stack("decoder.layers", decoder, depth="decoder_layers", stream="target"),
    ],
    vllm=None,
    residual=CENTRED,
)
