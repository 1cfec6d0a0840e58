activations: {type: int8, granularity: token}
weights: {type: int4, granularity: group}
