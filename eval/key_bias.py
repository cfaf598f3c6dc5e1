"""Measures what rounding to 4 bits costs, with and without a large bias on the keys."""

import json

import torch
from jsonargparse import auto_cli

import kvpop
from kvpop.data import load_corpus
from kvpop.export.bundled import DEFAULT_MODEL
from kvpop.hf.models import load_model, load_tokenizer


def set_key_bias(model, norm):
    """In each head of the first and the last layer, on the pair of dimensions that RoPE rotates most slowly."""
    dim = model.config.head_dim
    bias = torch.zeros(model.config.num_key_value_heads, dim)
    bias[:, [dim // 2 - 1, dim - 1]] = norm * torch.tensor([0.8, -0.6])
    for layer in (model.model.layers[0], model.model.layers[-1]):
        layer.self_attn.k_proj.bias = torch.nn.Parameter(bias.flatten())


@torch.no_grad()
def main(*, data: str, length: int = 1024, limit: int = 2) -> None:
    """Print the KL of the second half of each text, with nothing evicted.

    Args:
        data: Text.
        length: Tokens of each text.
        limit: How many texts to use.
    """
    model = load_model(DEFAULT_MODEL, torch.float32, "cpu")
    corpus = load_corpus([data], load_tokenizer(DEFAULT_MODEL), length=length, min_length=length, limit=limit)
    texts = torch.stack([document.tokens.long() for document in corpus])
    for norm in (0, 780):
        set_key_bias(model, norm)
        dense = model(texts, logits_to_keep=length // 2).logits.log_softmax(-1)
        with kvpop.attach(model, "streaming", length, bits=4) as cache:
            rounded = model(texts, logits_to_keep=length // 2, **cache.as_argument()).logits.log_softmax(-1)
        print(json.dumps({"bias": norm, "kl": (dense.exp() * (dense - rounded)).sum(-1).mean().item()}))


if __name__ == "__main__":
    auto_cli(main)
