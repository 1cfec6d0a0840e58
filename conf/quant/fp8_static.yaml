activations: {type: fp8, granularity: tensor}
weights: {type: fp8, granularity: tensor}
