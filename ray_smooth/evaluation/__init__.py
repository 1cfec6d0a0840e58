"""Measures what quantization loses: the figures, each block's share, and a server's agreement."""
