"""Chooses each site's scales: its inputs, the solver and its losses, and the stored winners."""
