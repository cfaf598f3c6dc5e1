#!/usr/bin/env bash
# Measures the shipped scorers, as in eval/results/pretrained. It goes on after a stop.
set -euo pipefail

usage="Usage: eval/pretrained.sh TRACES.jsonl BOOK.txt CHATS.jsonl [GSM8K.jsonl]"
traces=${1:?$usage} book=${2:?$usage} chats=${3:?$usage} gsm8k=${4:-hf:openai/gsm8k}
here=$(dirname "$0") out=runs/pretrained
shipped=(eval --policy pretrained)

measure() {
    kvpop "${shipped[@]}" --output "$out/$1" --budget 256 "${@:2}"
}
packed() {
    python "$here/widened.py" -m kvpop "${shipped[@]}" --output "$out/$1" \
        --dtype bfloat16 --bits 4 --data "$traces" --last 1024 "${@:2}"
}

mkdir -p $out
python "$here/widened.py" "$here/recall.py" --book "$book" --output $out/facts --texts 12
packed 135m-4096 --memory 5898240 --length 4096
packed 135m-8192 --memory 5898240 --length 8192
measure passcode --task passcode --data "$book" --length 3200 --limit 6
python "$here/long_text.py" --book "$book" > $out/long-text.jsonl
measure traces --data "$traces" --limit 16
measure book --data "$book" --limit 8
measure chats --data "$chats" --prompt_length 64 --limit 8
packed 360m-4096 --model HuggingFaceTB/SmolLM2-360M-Instruct --memory 10485760 --length 4096 --limit 4
packed 360m-8192 --model HuggingFaceTB/SmolLM2-360M-Instruct --memory 10485760 --length 8192

large=HuggingFaceTB/SmolLM2-1.7B-Instruct
python "$here/widened.py" "$here/recall.py" --book "$book" --output $out/1.7b-ruler --model $large --texts 10 \
    --tasks multi-key multi-value variable-tracking qa --arms random 'pretrained, 4 bits' --length 1024 --memory 25165824
python "$here/widened.py" -m kvpop eval --policy pretrained --model $large --task gsm8k --data "$gsm8k" --dtype bfloat16 \
    --bits 4 --memory 9437184 --window 16 --protect_prompt false --temperature 0 --max_new_tokens 256 \
    --batch_size 40 --limit 40 --output $out/1.7b-gsm8k
