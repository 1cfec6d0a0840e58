"""Number formats: levels, step rules and packing. Tensors in, tensors out.

Suffixes give shapes, here and above: B sites of a batch, R rows, C channels, O outputs, G groups
of channels, and c the channels of one group.
"""
