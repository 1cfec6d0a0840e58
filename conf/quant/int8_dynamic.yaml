activations: {type: int8, granularity: token}
weights: {type: int8, granularity: channel}
