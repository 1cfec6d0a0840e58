activations: {type: mxfp8, granularity: group}
weights: {type: mxfp8, granularity: group}
