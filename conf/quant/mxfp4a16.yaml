activations: null
weights: {type: mxfp4, granularity: group}
