#!/usr/bin/env bash
# Makes the ablations and the table of all policies in eval/results, in about four hours on one core.
# Run it from the repository's root; it goes on after a stop.
set -euo pipefail

usage="Usage: eval/reproduce.sh TRAIN.jsonl VALIDATION.jsonl FILLER.txt"
train=${1:?$usage} validation=${2:?$usage} filler=${3:?$usage}

for grid in table lse; do
    kvpop ablate --config "configs/ablations/$grid.yaml" --train "$train" --validation "$validation"
done

python eval/quoting_text.py --output runs/quoting.jsonl
kvpop ablate --config configs/ablations/state.yaml --train runs/quoting.jsonl --validation "$validation"

kvpop export runs/ablations/table/runs/mlp-*/seed-0 runs/table/mlp
kvpop export runs/ablations/table/runs/mlstm-delayed-*/seed-0 runs/table/mlstm
kvpop fit --config configs/smollm2-dms.yaml --ckpt_path last --data.train "$train" --data.validation "$validation"
kvpop export runs/smollm2-dms runs/table/dms
kvpop calibrate --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$train" --limit 8 \
    --output runs/table/queries.safetensors

kvpop eval --config smollm2 --data "kl=$validation" "passcode=$filler" --output runs/table/report
