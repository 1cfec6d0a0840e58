defaults:
  - default

app_name: ray-smooth
template: |
  ray-smooth moves a model's activation outliers into its weights, so that it quantizes well.

  Examples:
    ray-smooth model=HuggingFaceTB/SmolLM2-135M-Instruct output_dir=out
    ray-smooth model=/models/m stage=plan smooth.file=rules.yaml
    ray-smooth model=/models/m output_dir=out data.path=chats.jsonl quant=fp8_static
    ray-smooth model=/models/m output_dir=out engine=vllm engine.tensor_parallel_size=8
    ray-smooth -m model=/models/m output_dir=sweep smooth.alpha=0.4,0.6,auto write_model=false export=false
    ray-smooth self_test=true engine=vllm engine.tensor_parallel_size=8

  Write settings as key=value. docs/settings.md explains each one. The main ones:
    model, output_dir   A checkpoint folder or a Hugging Face id, and the folder for the results
    data.path           JSON Lines, JSON, Parquet, CSV, text, a folder, a glob or a dataset
    data.samples        How many sequences to calibrate on, of at most data.length tokens
    quant               The scheme to smooth for, and to write quantized/ in
    quant.target_kl     Give some modules more bits, until the KL divergence is at most this
    smooth.alpha        auto searches each site's scales, and a number from 0 to 1 pins them
    smooth.exclude      Modules to leave as they are, as in 'smooth.exclude=[model.layers.0]'
    stage               The last stage: plan (a dry run), calibrate, search, convert or all
    stats               Saved statistics, ours or AngelSlim's, in place of calibrating
    evaluate.samples    Held-out sequences to measure the gain on. 0 turns that off
    overwrite           Replace a finished result. Without it, the same command resumes

  Choose from a group with group=option:
  $APP_CONFIG_GROUPS
  All settings, with their defaults:
  $CONFIG
