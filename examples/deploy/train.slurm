#!/bin/bash
# An elastic run on a job's nodes, which saves before the time limit and then queues itself again.
# Its arguments go to `thinwire train`:
#   sbatch examples/deploy/train.slurm --data corpus.txt --out runs/first
#SBATCH --job-name=thinwire
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

# The secret travels in the environment. To let machines outside the job join, export your own before sbatch.
THINWIRE_SECRET=${THINWIRE_SECRET:-$(openssl rand -hex 16)}
RUN_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):${RUN_PORT:-29501}
export THINWIRE_SECRET RUN_ADDRESS

# Each node runs one launcher, which starts a worker for each of its GPUs. exec lets the signal reach it.
status=0
# shellcheck disable=SC2016
srun --kill-on-bad-exit=0 --wait=0 bash -c '
    if [ "$SLURM_NODEID" = 0 ]; then
        exec thinwire train --elastic --listen "$RUN_ADDRESS" "$@"
    fi
    exec thinwire train --join "$RUN_ADDRESS" "$@"
' thinwire "$@" || status=$?

if [ "$status" = 130 ]; then  # it has stopped with a checkpoint, and the same command resumes
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
