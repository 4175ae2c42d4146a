#!/bin/bash
# Train a head on several nodes (docs/how-to/cluster.md). The arguments are those of `eagle train`.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
set -euo pipefail

# The ranks of all the nodes find each other at the job's first node.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# Slurm sends SIGTERM 300 s before the time limit.
# torchrun passes that on to its ranks, which save after their current step.
srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:${PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --shutdown-timeout 280 -m eagle.train.main_deepspeed "$@"
