"""Decodes under kvpress's decoding press. A script for a Python that has kvpress, which pins an older transformers.

Its argument is the settings, as JSON. It answers each line of input, an interval, with one line after one step.
"""

import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import torch
import transformers
from kvpress import DecodingPress, StreamingLLMPress
from transformers import AutoModelForCausalLM, DynamicCache


def steps(settings: dict[str, Any], interval: int) -> Iterator[None]:
    """Decode one step for each `next`. Between two compressions the cache grows by `interval` tokens."""
    model = AutoModelForCausalLM.from_pretrained(settings["model"], dtype="auto", attn_implementation="sdpa")
    model.to(settings["device"])
    kept = settings["slots"] - interval
    cache = DynamicCache()
    tokens = torch.randint(model.config.vocab_size, (1, kept), device=model.device)
    model(tokens, past_key_values=cache, logits_to_keep=1)
    cache.batch_repeat_interleave(settings["batch"])
    tokens = tokens[:, :1].repeat(settings["batch"], 1)
    # Its score reads neither keys nor hidden states.
    with DecodingPress(StreamingLLMPress(), interval, kept, hidden_states_buffer_size=0)(model):
        while True:
            tokens = model(tokens, past_key_values=cache, logits_to_keep=1).logits.argmax(-1)
            assert kept <= cache.get_seq_length() < kept + interval, "The press did not compress."
            # Waits for a GPU.
            tokens.cpu()
            yield


def main() -> None:
    settings = json.loads(sys.argv[1])
    answers = sys.stdout
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(settings["threads"])
    decoders = {interval: steps(settings, interval) for interval in settings["intervals"]}
    print(
        f"kvpress {version('kvpress')}, transformers {version('transformers')}, torch {version('torch')}",
        file=answers,
        flush=True,
    )
    with torch.no_grad():
        for line in sys.stdin:
            next(decoders[int(line)])
            print(file=answers, flush=True)


if __name__ == "__main__":
    main()
