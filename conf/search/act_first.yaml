# min, max and steps give the multiplier m here, not alpha.
mode: act_first
min: 0.1
steps: 10
