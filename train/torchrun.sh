#!/usr/bin/env bash
# Trains on several machines: run it on each, with its own NODE_RANK. The same commands resume a stopped run.
set -euo pipefail

config=${1:?Give a config: NODES=2 NODE_RANK=0 MASTER_ADDR=HOST train/torchrun.sh CONFIG [FLAGS OF kvpop fit]}
shift
: "${NODES:?Set it to the number of machines.}"
: "${NODE_RANK:?Set it to the number of this machine, from 0.}"
: "${MASTER_ADDR:?Set it to the address of machine 0.}"
devices=${DEVICES:-8}

# Batches differ in length, which fragments the default allocator.
export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}
# After SIGTERM the ranks finish their step and save. torchrun's default gives them only 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-900}

exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$devices" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-29500}" \
    -m kvpop fit --config "$config" --ckpt_path last \
    --trainer.num_nodes "$NODES" --trainer.devices "$devices" "$@"
