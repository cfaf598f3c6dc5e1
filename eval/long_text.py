"""The loss on a book far past the trained length, beside the dense model's on the last 1,024 tokens alone.

Usage: python eval/long_text.py --book BOOK.txt [--engine vllm]
"""

import json
import sys
from collections.abc import Sequence
from statistics import fmean

import torch
from torch.nn import functional

import kvpop
from kvpop.cli.options import run
from kvpop.data import read_text
from kvpop.eval.settings import EngineName
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.models import load_tokenizer
from kvpop.serving.offline import running_vllm
from kvpop.serving.settings import ServerConfig
from kvpop.workflows.models import open_model

CONTROL = 1024
SCORED = 512


@torch.no_grad()
def main(
    *,
    book: str,
    positions: Sequence[int] = (8192, 16384, 24576, 32768),
    bits: Sequence[int] = (16, 4),
    model: str = DEFAULT_MODEL,
    engine: EngineName = "transformers",
) -> None:
    """Print, as JSON lines, the mean loss of the 512 tokens before each position.

    Args:
        book: A text file.
        positions: Rising, and at least 1,024 apart.
        bits: The widths to run the shipped scorers at, in 256 slots.
        model: One that has shipped scorers.
        engine: What reads the book.
    """
    tokens = load_tokenizer(model)(read_text(book), verbose=False, return_tensors="pt").input_ids
    network = open_model(model, "cpu", "float32")

    def loss(start, stop, **cache):
        logits = network(tokens[:, start : stop - 1], logits_to_keep=SCORED, **cache).logits
        return functional.cross_entropy(logits[0], tokens[0, stop - SCORED : stop]).item()

    def attached(width):
        with kvpop.attach(network, "pretrained", 256, bits=width) as cache:
            for stop in positions:
                cache.prefill(tokens[:, cache.get_seq_length() : stop - CONTROL])
                yield loss(stop - CONTROL, stop, **cache.as_argument())

    def served(width):
        from vllm import SamplingParams

        arguments = {"dtype": "float32", "kv_cache_memory_bytes": 2**28}
        with running_vllm(model, ServerConfig(policy="pretrained", budget=256, bits=width), arguments) as llm:
            text = tokens[0, : positions[-1]].tolist()
            (reply,) = llm.generate(
                {"prompt_token_ids": text}, SamplingParams(max_tokens=1, prompt_logprobs=0)
            )
        for stop in positions:
            yield -fmean(reply.prompt_logprobs[at][text[at]].logprob for at in range(stop - SCORED, stop))

    def show(name, losses):
        print(json.dumps({"cache": name, "loss": dict(zip(positions, losses, strict=True))}), flush=True)

    show("control", (loss(stop - CONTROL, stop) for stop in positions))
    for width in bits:
        show(f"{engine}, {width} bits", (served if engine == "vllm" else attached)(width))


if __name__ == "__main__":
    run(main, "long_text", sys.argv[1:])
