"""What an architecture file imports. See docs/families.md."""

from ray_smooth.plan.blocks import (
    MLP,
    Architecture,
    Attention,
    Fold,
    Linear,
    MoE,
    NoNorm,
    Norm,
    Stack,
)
from ray_smooth.plan.site import Rope, Span

__all__ = [
    "MLP",
    "Architecture",
    "Attention",
    "Fold",
    "Linear",
    "MoE",
    "NoNorm",
    "Norm",
    "Rope",
    "Span",
    "Stack",
]
