#!/usr/bin/env bash
# HY3's second phase, with no GPU, engine or data. Give it the first phase's model and output_dir.
exec "$(dirname "$0")/hy3.sh" cluster.device=cpu 'stats=${output_dir}/stats' "$@"
