"""Quantizers, formulas, the grid and the solver: tensors in, tensors out.

Suffixes give shapes: B sites of a batch, R rows, C channels, O outputs, G groups of channels.
"""
