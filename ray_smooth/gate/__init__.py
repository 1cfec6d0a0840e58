"""The proofs that a result must pass: each layer, the written bytes and the whole model."""
