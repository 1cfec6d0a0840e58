"""Proof that the smoothed model computes what the original does."""
