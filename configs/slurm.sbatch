#!/bin/bash
# Runs any recipe on any number of nodes. Its arguments are those of `selftaught fit`:
#
#   selftaught configs slurm > job.sbatch
#   selftaught prepare --config rlvr
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --time 4:00:00 job.sbatch --config rlvr --run_dir runs/a
#
# Ask for one task for each GPU. Five minutes before the time limit, the ranks save and requeue the job, which then
# resumes. Raise the 300 if a step and a save take longer.
#SBATCH --job-name=selftaught
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -eu

# `selftaught prepare` has filled the cache. Submit with HF_HUB_OFFLINE=0 if the nodes may download.
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
if [ -n "${SLURM_CPUS_PER_TASK:-}" ]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
fi

exec srun --kill-on-bad-exit=1 selftaught fit --run_dir "runs/job-$SLURM_JOB_ID" \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" "$@"
