#!/usr/bin/env bash
# Trains under SLURM: sbatch train/slurm.sh CONFIG [FLAGS OF kvpop fit]
# Before the time limit the job saves and requeues itself, and every start resumes from last.ckpt.
#SBATCH --job-name=kvpop
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

config=${1:?Give a config: sbatch train/slurm.sh CONFIG [FLAGS OF kvpop fit]}
shift
job=${SLURM_JOB_ID:?Submit this script with sbatch.}
if [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
fi

# Batches differ in length, which fragments the default allocator.
export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}

# Through scancel, which reaches the tasks: srun itself answers SIGTERM by killing them.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$job"' USR1

srun --kill-on-bad-exit=1 kvpop fit --config "$config" --ckpt_path last \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" \
    "$@" &
tasks=$!

status=0
wait "$tasks" || status=$?
if $out_of_time; then
    # The trap cut the first wait short.
    status=0
    wait "$tasks" || status=$?
    if ((status != 0)); then
        exec scontrol requeue "$job"
    fi
fi
exit "$status"
