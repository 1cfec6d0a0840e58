"""Loads, builds, hooks and streams models through transformers."""
