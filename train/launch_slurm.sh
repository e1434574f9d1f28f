#!/usr/bin/env bash
# A Slurm job for `dotsjax prepare` or `dotsjax train`:
#
#   sbatch --nodes 1 train/launch_slurm.sh train configs/h100-8.yaml --output-dir /shared/run [more]
#
# Under Slurm JAX gives each task one GPU. Ten minutes before the time limit the tasks are told to save and stop; submit
# the same command again to resume. A preempted job is requeued and resumes by itself, from its last checkpoint if the
# cluster gives no grace time.
#SBATCH --job-name=dotsjax
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# srun answers SIGTERM by killing its tasks, so this shell takes the signal and hands it to them.
trap 'scancel --signal=TERM "$SLURM_JOB_ID"' TERM
srun --kill-on-bad-exit=0 --cpus-per-task "$SLURM_CPUS_PER_TASK" "${DOTSJAX:-dotsjax}" "$@" --coordinator auto &
wait $! || wait $!  # the trap ends the first wait early
