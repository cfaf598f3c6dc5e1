#!/usr/bin/env bash
# Makes the ablation and the table in eval/results. Run it from the repository's root; it goes on after a stop.
set -euo pipefail

usage="Usage: eval/reproduce.sh TRAIN.jsonl VALIDATION.jsonl FILLER.txt"
train=${1:?$usage} validation=${2:?$usage} filler=${3:?$usage}

kvpop ablate --config configs/ablations/state.yaml --train "$train" --validation "$validation"

# The table's scorers are the ablation's first seed.
kvpop export runs/ablations/state/runs/mlp-*/seed-0 runs/table/mlp
kvpop export runs/ablations/state/runs/mlstm-delayed-*/seed-0 runs/table/mlstm
for budget in 128 64; do
    kvpop fit --config configs/smollm2-dms.yaml --model.budget "$budget" --ckpt_path last \
        --data.train "$train" --data.validation "$validation" --trainer.default_root_dir "runs/dms-$budget"
    kvpop export "runs/dms-$budget" "runs/table/dms-$budget"
done
kvpop calibrate --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$train" --length 512 --limit 8 \
    --output runs/table/queries.safetensors

kvpop eval --config smollm2 --data "kl=$validation" "passcode=$filler" --output runs/table/report
