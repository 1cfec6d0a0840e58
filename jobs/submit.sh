#!/usr/bin/env bash
# Submits this checkout, from any folder, to the Ray cluster that `ray job` is set up for.
#   jobs/submit.sh model=/mnt/models/m output_dir=/mnt/out 'smooth.exclude=["model.layers.0.*"]'
set -euo pipefail
cd "$(dirname "$0")/.."
exec ray job submit --working-dir . -- python -m ray_smooth "$@"
