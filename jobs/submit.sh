#!/usr/bin/env bash
# Submits this checkout, from any folder, to the Ray cluster that `ray job` is set up for.
#   jobs/submit.sh model=/mnt/models/m output_dir=/mnt/out 'smooth.exclude=["model.layers.0.*"]'
# RUNTIME_ENV=jobs/runtime_env.yaml also installs the dependencies on the nodes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [ -n "${RAY_AUTH_TOKEN:-}" ] || [ -f "${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}" ]; then
  export RAY_AUTH_MODE=${RAY_AUTH_MODE:-token} # `ray job` then sends it
fi
if [ -n "${HF_TOKEN:-}" ]; then
  echo "HF_TOKEN is not passed on, since Ray shows a job's variables. Set it on the nodes." >&2
fi
exec ray job submit --working-dir "$root" ${RUNTIME_ENV:+--runtime-env "$RUNTIME_ENV"} \
  -- python -m ray_smooth "$@"
