"""Gemma 2 and 3: Gemma's blocks, with a second norm after each."""

from dataclasses import replace

from ray_smooth.plan.families import gemma
from ray_smooth.plan.residual import NORM_AFTER

ARCHITECTURE = replace(
    gemma.ARCHITECTURE, model_types=["gemma2", "gemma3_text"], residual=NORM_AFTER
)
