#!/usr/bin/env bash
# HY3's first phase, on GPUs: the statistics and the search. It takes the arguments of hy3.sh.
exec "$(dirname "$0")/hy3.sh" stage=search "$@"
