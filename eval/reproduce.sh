#!/usr/bin/env bash
# Makes the ablations and the table of all policies in eval/results, in about four hours on one core.
# Run it from the repository's root; it goes on after a stop.
set -euo pipefail

usage="Usage: eval/reproduce.sh TRAIN.jsonl VALIDATION.jsonl FILLER.txt"
train=${1:?$usage} validation=${2:?$usage} filler=${3:?$usage}

for grid in state lse; do
    kvpop ablate --config "configs/ablations/$grid.yaml" --train "$train" --validation "$validation"
done

# The mLSTM again, with its memory free of charge.
scorers=()
for run in runs/ablations/state/runs/mlp-*/seed-*; do scorers+=("mlp=$run/scorers"); done
for run in runs/ablations/state/runs/mlstm-delayed-*/seed-*; do scorers+=("mlstm=$run/scorers"); done
kvpop eval --policy "${scorers[@]}" --against mlp --seed 0 1 2 --budget 254 --data "$validation" --length 2048 \
    --last 1024 --limit 10 --prompt_length 64 --output runs/slots

# The table's scorers are the ablation's first seed.
kvpop export runs/ablations/state/runs/mlp-*/seed-0 runs/table/mlp
kvpop export runs/ablations/state/runs/mlstm-delayed-*/seed-0 runs/table/mlstm
kvpop fit --config configs/smollm2-dms.yaml --ckpt_path last --data.train "$train" --data.validation "$validation"
kvpop export runs/smollm2-dms runs/table/dms
kvpop calibrate --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$train" --limit 8 \
    --output runs/table/queries.safetensors

kvpop eval --config smollm2 --data "kl=$validation" "passcode=$filler" --output runs/table/report
