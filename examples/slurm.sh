#!/usr/bin/env bash
# NOT RUN. From the repository's root: sbatch examples/slurm.sh RECIPE DIR
# The first node serves vLLM on each of its GPUs, and the others train. DIR is on a shared file system.
#SBATCH --nodes=3 --ntasks-per-node=1 --gpus-per-node=8 --exclusive --requeue
set -euo pipefail
export RECIPE=$1 OUT=$2 GPUS=8
export SERVER_KEY=$(python -c 'import secrets; print(secrets.token_hex())')
mapfile -t hosts < <(scontrol show hostnames)

srun --nodes=1 --ntasks=1 --nodelist="${hosts[0]}" bash -c '
    for gpu in $(seq 0 $((GPUS - 1))); do
        CUDA_VISIBLE_DEVICES=$gpu toolrl serve "$RECIPE" --host 0.0.0.0 --port $((8000 + gpu)) --api-key-env SERVER_KEY &
    done
    wait' &

export URLS=$(seq -s, -f "http://${hosts[0]}:%g" 8000 $((8000 + GPUS - 1)))
export NODES=$((${#hosts[@]} - 1)) HEAD=${hosts[1]}
# --resume starts a run that doesn't exist yet, and goes on with one that was pre-empted.
srun --nodes="$NODES" --ntasks="$NODES" --exclude="${hosts[0]}" bash -c '
    NODE=$SLURM_PROCID exec examples/nodes.sh "$RECIPE" --out "$OUT" --resume \
        --set train.sharding=fsdp2 --set train.max_staleness=2 --set generation.engine=server \
        --set "generation.server={urls: [$URLS], api_key: \"\${SERVER_KEY}\", patience: 900}"'
