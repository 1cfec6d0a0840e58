#!/usr/bin/env bash
# HY3 in one shot. It goes to the cluster in RAY_API_SERVER_ADDRESS or RAY_ADDRESS, or else runs here.
#   jobs/hy3.sh model=/mnt/hy3 output_dir=/mnt/out data.path=/mnt/chats.jsonl
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [ -n "${RAY_API_SERVER_ADDRESS:-}${RAY_ADDRESS:-}" ]; then
  exec "$root/jobs/submit.sh" +experiment=hy3 "$@"
fi
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
exec "${PYTHON:-python}" -m ray_smooth +experiment=hy3 "$@"
