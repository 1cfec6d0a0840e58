activations: {type: int8, granularity: tensor}
weights: {type: int8, granularity: channel}
