"""The quantized model: what is quantized, and its files in the compressed-tensors format."""
