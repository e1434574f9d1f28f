#!/usr/bin/env bash
# Runs `dotsjax prepare` or `dotsjax train` on every host of a Cloud TPU, or of each of its slices.
#
#   train/launch_tpu.sh NAME ZONE train gs://bucket/configs/v5e-256.yaml --output-dir gs://bucket/run [more]
#
# NAME is a TPU VM or, with MULTISLICE=1, a queued resource of several slices. dotsjax[tpu] must be installed on the
# hosts; DOTSJAX names its command there. After a preemption, run the same command again.
set -euo pipefail

if [ $# -lt 4 ]; then
  sed -n '2,7s/^# \{0,1\}//p' "$0" >&2
  exit 2
fi
name=$1 zone=$2
shift 2
target=(tpu-vm ssh "$name")
if [ -n "${MULTISLICE:-}" ]; then
  target=(queued-resources ssh "$name" --node all)
fi
# Quoted word by word, because the hosts' shell reads it again.
exec gcloud compute tpus "${target[@]}" --zone "$zone" --worker all \
  --command "$(printf '%q ' "${DOTSJAX:-dotsjax}" "$@" --coordinator auto)"
