"""What a family declares about its residual stream, outside the blocks of its layers."""

from dataclasses import dataclass

from ray_smooth.plan.parts import Norm

# Why a family cannot be rotated.
CENTRED = "its norms subtract the mean, which a rotation changes"
NORM_AFTER = "it has norms after its blocks, whose weights no linear layer can absorb"
UNDECLARED = "no built-in family says what reads and writes its residual stream"


@dataclass(frozen=True, kw_only=True)
class Predictors:
    """Multi-token-prediction layers. Each is built as the model's last layer is.

    `join` reads the next token's embedding and then the model's output, each through its norm.
    """

    owner: str | None = None  # holds `layers` and the rest; None: each layer follows the model's
    embedding_norm: Norm = Norm("enorm")
    hidden_norm: Norm = Norm("hnorm")
    join: str = "eh_proj"
    last_norm: Norm = Norm("shared_head.norm")
    embedding: str = "embed_tokens"  # this and the head are copies, which it may lack
    head: str = "shared_head.head"


@dataclass(frozen=True, kw_only=True)
class Residual:
    """A stream that only RMSNorms read. The embedding and the last norm lie in the base model."""

    embedding: str = "embed_tokens"
    norm: Norm = Norm("norm")
    head: str = "lm_head"
    predictors: Predictors | None = None
