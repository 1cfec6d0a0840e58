# For a cluster that has only Ray. Where the image has these packages, leave this file out.
pip:
  - accelerate>=1.1
  - backports.zstd>=1;python_version<"3.14"
  - compressed-tensors>=0.17
  - filelock>=3.12
  - huggingface-hub>=1.0
  - hydra-core>=1.3.2,<1.4
  - isal>=1.6.1
  - jinja2>=3.1
  - matplotlib>=3.8
  - mistral-common>=1.13
  - mpmath>=1.3
  - numpy>=1.26
  - packaging>=23
  - pillow>=11.2
  - psutil>=5.9
  - pyarrow>=15
  - pydantic>=2.7,<3
  - pyyaml>=6
  - safetensors>=0.6
  - torch>=2.11
  - tqdm>=4.66
  - transformers>=5.17,<6
  - xopen>=2.1
  - vllm>=0.32,<0.37
config:
  setup_timeout_seconds: 1800
