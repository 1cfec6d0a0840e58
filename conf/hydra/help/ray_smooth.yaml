defaults:
  - default

app_name: ray-smooth
template: |
  ray-smooth moves a model's activation outliers into its weights, so that it quantizes well.

  Examples:
    ray-smooth model=HuggingFaceTB/SmolLM2-135M-Instruct output_dir=out
    ray-smooth model=/models/m stage=plan smooth.file=rules.yaml
    ray-smooth model=/models/m output_dir=out data.path=text.jsonl quant=int8_static
    ray-smooth model=/models/m output_dir=out engine=vllm engine.tensor_parallel_size=8

  Choose from a group with group=option:
  $APP_CONFIG_GROUPS
  Change a setting with key=value. docs/settings.md explains each one:
  $CONFIG
