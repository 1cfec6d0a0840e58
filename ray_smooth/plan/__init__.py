"""From a model's config and tensor shapes to the sites to smooth. Reads no weights."""
