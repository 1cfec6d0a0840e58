activations: null
weights: {type: int8, granularity: group}
