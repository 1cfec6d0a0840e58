activations: {type: fp8, granularity: token}
weights: {type: fp8, granularity: channel}
experts: mxfp4
