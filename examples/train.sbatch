#!/bin/bash
# Train on a Slurm cluster, through preemptions and time limits:
#
#   sbatch examples/train.sbatch --data pets OUTPUT_DIR runs/pets
#
# Flags before the script's name replace those below. Give as many tasks as GPUs.

#SBATCH --job-name=maskrcnn
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00

# Five minutes before the time limit, the tasks get SIGUSR1, and save. Allow for one evaluation.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# When one task has ended, the others have two minutes to follow.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 maskrcnn train "$@"
status=$?

# 138 follows SIGUSR1, and 143 the SIGTERM that begins a preemption's grace time.
# `scancel` ends this script too, so a cancelled job does not come back.
if [[ $status == 138 || $status == 143 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
