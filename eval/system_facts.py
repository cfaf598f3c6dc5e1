"""Measures the loss on six facts of a system message, asked for after a long chat."""

import json
from collections import defaultdict
from itertools import islice
from statistics import fmean

import torch
from jsonargparse import auto_cli
from transformers import DynamicCache

import kvpop
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.layers import placement_of
from kvpop.hf.models import load_model, load_tokenizer

# What the system message says before each fact, and the fact.
FACTS = [
    ("The customer's name is", " Odile Varnhagen"),
    ("Her booking code is", " QX-48213"),
    ("She lives in the town of", " Brindlemouth"),
    ("Her dog is called", " Pemberton"),
    ("Her appointment is on", " 17 March at 9:40"),
    ("The password for her locker is", " amber-tortoise"),
]


def chats(path, tokenizer, length):
    """Yield the tokens of chats of `length` tokens: the facts, and then turns from the file, one chat after another."""
    system = "You are a helpful assistant. " + " ".join(f"{opening}{fact}." for opening, fact in FACTS)
    messages = [{"role": "system", "content": system}]
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        for line in file:
            turns = json.loads(line)["messages"]
            messages += [
                each for each in turns if each["role"] in ("user", "assistant") and each.get("content")
            ]
            tokens = tokenizer(
                tokenizer.apply_chat_template(messages, tokenize=False), verbose=False
            ).input_ids
            if len(tokens) >= length:
                yield torch.tensor([tokens[:length]])
                del messages[1:]


def loss_on_facts(model, tokenizer, cache):
    """The mean loss a token of the facts, which the assistant states one after another."""
    opening_of_turn = (
        "<|im_end|>\n<|im_start|>user\nRepeat what you know of me.<|im_end|>\n<|im_start|>assistant\n"
    )
    tokens = tokenizer(opening_of_turn).input_ids
    asked = []
    for opening, fact in FACTS:
        tokens += tokenizer(opening).input_ids
        answer = tokenizer(fact).input_ids
        asked += range(len(tokens), len(tokens) + len(answer))
        tokens += answer + tokenizer(".\n").input_ids
    tokens = torch.tensor(tokens)
    asked = torch.tensor(asked)
    logits = model(tokens[None], past_key_values=cache).logits[0].float()
    return torch.nn.functional.cross_entropy(logits[asked - 1], tokens[asked]).item()


@torch.no_grad()
def main(
    *, data: str, policy: str = "pretrained", length: int = 4096, limit: int = 3, dtype: str = "bfloat16"
) -> None:
    """Print the loss under the dense cache, and under the scorers in an eighth and a sixteenth of its bytes.

    Args:
        data: A JSON Lines file of chats.
        policy: The scorers.
        length: Tokens of each chat.
        limit: How many chats to make.
        dtype: The model's.
    """
    model = load_model(DEFAULT_MODEL, getattr(torch, dtype), "cpu")
    tokenizer = load_tokenizer(DEFAULT_MODEL)
    dense_bytes = placement_of(model).shape.dense_bytes(length, model.dtype.itemsize)
    losses = defaultdict(list)
    for chat in islice(chats(data, tokenizer, length), limit):
        dense = DynamicCache(config=model.config)
        model(chat, past_key_values=dense, logits_to_keep=1)
        losses["dense"].append(loss_on_facts(model, tokenizer, dense))
        for saving in (8, 16):
            with kvpop.attach(model, policy, memory=dense_bytes // saving) as cache:
                cache.prefill(chat)
                losses[f"1/{saving}"].append(loss_on_facts(model, tokenizer, cache))
    for label, found in losses.items():
        print(json.dumps({"cache": label, "loss": fmean(found), "chats": found}))


if __name__ == "__main__":
    auto_cli(main)
