activations: null
weights: {type: int4, granularity: group}
