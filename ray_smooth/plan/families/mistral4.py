"""Mistral Small 4, a relative of DeepSeek that vLLM's own class loads only from Mistral's files."""

from dataclasses import replace

from ray_smooth.plan.families import deepseek

ARCHITECTURE = replace(deepseek.ARCHITECTURE, model_types=["mistral4"], vllm=None)
