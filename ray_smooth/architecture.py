"""What an architecture file imports. See docs/families.md."""

from ray_smooth.plan.blocks import (
    MLP,
    Architecture,
    Attention,
    NoNorm,
    Stack,
)
from ray_smooth.plan.mixtures import MoE
from ray_smooth.plan.parts import Fold, Linear, Norm
from ray_smooth.plan.readers import Readers
from ray_smooth.plan.site import Rope, Span, Ties

__all__ = [
    "MLP",
    "Architecture",
    "Attention",
    "Fold",
    "Linear",
    "MoE",
    "NoNorm",
    "Norm",
    "Readers",
    "Rope",
    "Span",
    "Stack",
    "Ties",
]
