activations: null
weights: {type: int4_asym, granularity: group}
