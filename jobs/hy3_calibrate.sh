#!/usr/bin/env bash
# HY3's first phase, on GPUs: the statistics, the search and the rounding. It takes hy3.sh's arguments.
exec "$(dirname "$0")/hy3.sh" stage=round "$@"
