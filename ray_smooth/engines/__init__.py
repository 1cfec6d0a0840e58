"""Engines run token ids through a model and feed its taps to a recorder."""
