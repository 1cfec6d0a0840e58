"""Finds the exact folds of a model that no family describes. It reads no weights."""
