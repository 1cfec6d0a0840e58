"""Chooses the levels of weights that need more than rounding to nearest."""
