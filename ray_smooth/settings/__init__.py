"""The settings and the per-module rules, with their validation."""
