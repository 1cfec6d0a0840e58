activations: {type: fp8, granularity: group}
weights: {type: fp8, granularity: block}
