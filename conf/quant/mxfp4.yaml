activations: {type: mxfp4, granularity: group}
weights: {type: mxfp4, granularity: group}
