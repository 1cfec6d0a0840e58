#!/usr/bin/env bash
# Checks that the vLLM of $PYTHON (default: python) fits the patches, and names what is missing.
# It changes nothing: collectors apply the patches in memory as they start.
set -euo pipefail
root=$(cd -P "$(dirname "$0")/.." && pwd)
if [ -d "$root/ray_smooth" ]; then # a checkout, which need not be installed
  export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
fi
export VLLM_NO_USAGE_STATS=1 VLLM_LOGGING_LEVEL=${VLLM_LOGGING_LEVEL:-ERROR}
exec "${PYTHON:-python}" -m ray_smooth.patches.check
