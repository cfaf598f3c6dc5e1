#!/usr/bin/env bash
# Measures the shipped scorers, as in eval/results/pretrained. It goes on after a stop.
set -euo pipefail

usage="Usage: eval/pretrained.sh TRACES.jsonl BOOK.txt CHATS.jsonl"
traces=${1:?$usage} book=${2:?$usage} chats=${3:?$usage}

measure() {
    kvpop eval --policy pretrained --protect_prompt own --output "runs/pretrained/$1" "${@:2}"
}

measure facts-10 --task passcode planted-fact multi-key --data "$book" --length 3200 --limit 12
measure facts-3 --task passcode planted-fact multi-key --data "$book" --limit 16
measure traces --data "$traces"
# The same positions as at 256 slots. Some whole prompts do not fit 128.
measure traces-128 --data "$traces" --budget 128 --last 768 --prompt_length 64 --limit 20
measure book --data "$book" --limit 16
measure chats --data "$chats" --prompt_length 64 --limit 16
measure traces-long --data "$traces" --length 4096 --last 1024
