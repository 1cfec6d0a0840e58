activations: {type: fp8, granularity: token}
weights: {type: int4, granularity: group}
