"""Relatives of DeepSeek that vLLM runs in fused kernels, or only from Mistral's own files."""

from dataclasses import replace

from ray_smooth.plan.families import deepseek

ARCHITECTURE = replace(
    deepseek.ARCHITECTURE, model_types=["deepseek_v32", "glm_moe_dsa", "mistral4"], vllm=None
)
