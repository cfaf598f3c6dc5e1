"""The KL of several scorers in a sixteenth of the dense cache's bytes, at the end of long chats, traces and passages.

Usage: python eval/widened.py eval/long_kl.py --chats CHATS.jsonl --traces TRACES.jsonl --book BOOK.txt
"""

import json
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from statistics import fmean

import torch
from system_facts import chats as joined_chats

import kvpop
from kvpop.cli.options import run
from kvpop.eval.kl import TeacherForcing
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.layers import placement_of
from kvpop.hf.models import load_model, load_tokenizer

LAST = 1024
SAVING = 16


def long_traces(path, tokenizer, length):
    for line in Path(path).read_text(encoding="utf-8").splitlines():
        text = tokenizer.apply_chat_template(json.loads(line)["messages"], tokenize=False)
        tokens = tokenizer(text, verbose=False).input_ids
        if len(tokens) >= length:
            yield tokens[:length]


def passages(path, tokenizer, length):
    tokens = tokenizer(Path(path).read_text(encoding="utf-8"), verbose=False).input_ids
    # The first has the table of contents.
    for start in range(length, len(tokens) - length, length):
        yield tokens[start : start + length]


@torch.no_grad()
def main(
    *,
    chats: str,
    traces: str,
    book: str,
    policy: Sequence[str] = ("pretrained",),
    length: int = 4096,
    limit: int = 3,
) -> None:
    """Print a JSON line for each kind of text and each policy. The model is the 135M, in bf16.

    Args:
        chats: A JSON Lines file of chats, which are joined as in system_facts.py.
        traces: A JSON Lines file of reasoning traces, as messages.
        book: A text file.
        policy: The scorers to compare.
        length: Tokens of each text.
        limit: How many texts of each kind.
    """
    model = load_model(DEFAULT_MODEL, torch.bfloat16, "cpu")
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    memory = placement_of(model).shape.dense_bytes(length, model.dtype.itemsize) // SAVING
    kinds = {
        "chats": (chat[0].tolist() for chat in joined_chats(chats, tokenizer, length)),
        "traces": long_traces(traces, tokenizer, length),
        "book": passages(book, tokenizer, length),
    }
    for kind, texts in kinds.items():
        found = {name: [] for name in policy}
        for tokens in islice(texts, limit):
            text = TeacherForcing(model, tokens)
            for name in policy:
                with kvpop.attach(model, name, memory=memory) as cache:
                    found[name].append(text.compare(cache, length - LAST)[0])
        for name, kls in found.items():
            print(json.dumps({"text": kind, "policy": name, "kl": fmean(kls), "texts": kls}), flush=True)


if __name__ == "__main__":
    run(main, "long_kl", sys.argv[1:])
