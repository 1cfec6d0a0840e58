activations: null
weights: {type: nvfp4, granularity: group}
