activations: {type: nvfp4, granularity: group}
weights: {type: nvfp4, granularity: group}
