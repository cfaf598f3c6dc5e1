#!/usr/bin/env bash
# Trains on this machine, with the config's trainer.devices. The same command resumes a stopped run.
set -euo pipefail

config=${1:?Give a config: train/node.sh CONFIG [FLAGS OF kvpop fit]}
shift

# Batches differ in length, which fragments the default allocator.
export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}

exec kvpop fit --config "$config" --ckpt_path last --trainer.num_nodes 1 "$@"
