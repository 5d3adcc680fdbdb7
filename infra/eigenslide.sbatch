#!/usr/bin/env bash
# One eigenslide command on a Ray cluster that spans the allocation:
#   sbatch infra/eigenslide.sbatch run study.yaml --store /shared/lab/store
#SBATCH --job-name=eigenslide
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --gpus-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RAY_ADDRESS="$head:${RAY_PORT:-6379}" RAY_USAGE_STATS_ENABLED=0
# Other users of the machines can reach Ray's ports.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

steps=()
trap 'kill "${steps[@]}" 2>/dev/null || true; wait' EXIT
ray_start=(ray start --block --num-cpus "$SLURM_CPUS_PER_TASK")

# The script runs on the first node, so the command's driver is on the head.
"${ray_start[@]}" --head --port "${RAY_PORT:-6379}" --include-dashboard false &
steps+=($!)
if ((SLURM_JOB_NUM_NODES > 1)); then
    others=$((SLURM_JOB_NUM_NODES - 1))
    srun --nodes "$others" --ntasks "$others" --cpus-per-task "$SLURM_CPUS_PER_TASK" \
        --exclude "$head" "${ray_start[@]}" --address "$RAY_ADDRESS" &
    steps+=($!)
fi

# A job sizes its pool of actors by the nodes that are up when it starts.
timeout 600 python - <<'PYTHON'
import os, time, ray
ray.init(logging_level="error")
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

eigenslide "$@"
