# docs/settings.md explains each key.
defaults:
  - _self_
  - engine: auto
  - quant: int8_dynamic
  - search: solve
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - override hydra/help: ray_smooth

model: null
output_dir: null
upload_to: null
stage: all
stats: null
stats_from_other_weights: false
scales: null
rotate: false
export: auto
write_model: true
self_test: false
trust_remote_code: false
overwrite: false
seed: 0

data:
  path: null
  column: null
  subset: null
  split: train
  samples: 128
  length: 512
  on_error: stop
  quotes: auto
  generate: auto
  pictures: true

engine:
  tensor_parallel_size: 1
  replicas: null
  dtype: auto
  stream: null
  vllm_args: null

calibrate:
  norms: true
  attention: true
  down: true
  experts: true
  ema_momentum: 0.9
  percentile: null
  percentile_stride: 1
  rows: null
  expert_rows: 512
  gradients: null

quant:
  kv_cache: null
  group_size: 128
  ignore: []
  experts: null
  per_module: null
  rounding: auto
  target_kl: null
  max_size: null

search:
  min: 0.0
  max: 1.0
  steps: 11
  use_ema: false
  clamp_min: 0.03
  clamp_max: 10.0
  power_of_two: false

# Null takes the value from `file`, or else SmoothQuantConfig's default.
smooth:
  file: null
  alpha: null
  only_appliers: null
  skip_appliers: null
  include: null
  exclude: null
  per_module: null
  observe_include: null
  observe_exclude: null
  unmatched: null
  architecture: null

evaluate:
  samples: 16
  length: 512
  path: null
  max_kl: 1.0
  require_gain: auto
  quote: false
  served: false
  answer_length: 1024
  sensitivity: false
  compare: []

cluster:
  address: null
  device: auto
  searchers: null
  converters: null
  wait_seconds: 600
  timeout_seconds: 3600
  retries: 3
  dashboard: false

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.env:RAY_SMOOTH_SCRATCH,.}
    subdir: .
