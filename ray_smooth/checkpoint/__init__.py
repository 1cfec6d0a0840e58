"""Finds, reads, folds and writes safetensors checkpoints, one tensor at a time."""
