#!/usr/bin/env bash
# Runs `dotsjax batch` on every host of a Cloud TPU slice or a Slurm allocation.
#
#   infer/launch.sh tpu NAME ZONE MANIFEST --output-dir gs://bucket/run [more flags]
#   infer/launch.sh slurm MANIFEST --output-dir /shared/run [more flags]
#
# dotsjax must be installed on the hosts, and all of them must reach the manifest, its audio and the output folder.
# To resume, run the same command again. DOTSJAX names the command on the hosts (default: dotsjax).
set -euo pipefail

command=("${DOTSJAX:-dotsjax}" batch --coordinator auto)
if [ "${1:-}" = tpu ] && [ $# -ge 4 ]; then
  name=$2 zone=$3
  shift 3
  # Quoted word by word, because the hosts' shell reads it again.
  exec gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all --command "$(printf '%q ' "${command[@]}" "$@")"
elif [ "${1:-}" = slurm ] && [ $# -ge 2 ]; then
  shift
  # Under Slurm JAX gives each task one GPU, so start a task for each.
  exec srun --ntasks-per-node "${SLURM_GPUS_ON_NODE:-1}" --kill-on-bad-exit=0 "${command[@]}" "$@"
fi
sed -n '2,8s/^# \{0,1\}//p' "$0" >&2
exit 2
