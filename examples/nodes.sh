#!/usr/bin/env bash
# Trains on several nodes. Run it on each: NODES=2 NODE=0 HEAD=10.0.0.1 examples/nodes.sh RECIPE --out DIR
# Every node needs the recipe, its data and the run folder at the same paths.
set -euo pipefail
exec torchrun --nnodes "$NODES" --node-rank "$NODE" --nproc-per-node "${PROCESSES:-gpu}" \
    --master-addr "$HEAD" --master-port "${PORT:-29500}" -m toolrl train "$@"
