# @package _global_
# HY3 on 16 GPUs. Both phases take this one file: see jobs/README.md.
defaults:
  - override /engine: vllm
  - override /quant: fp8_static
  - override /search: grid

data:
  samples: 512
  length: 16384

engine:
  tensor_parallel_size: 16

search:
  min: 0.3
  max: 1.0
  steps: 8

smooth:
  only_appliers: [down]
  # qk and vo take these once only_appliers names them. smooth.alpha.down=0.6 pins down too.
  alpha: {qk: 0.6, vo: 0.5, down: auto}

evaluate:
  samples: 0
