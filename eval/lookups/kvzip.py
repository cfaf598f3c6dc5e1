"""kvpress's KVzip+, for measure.py. It runs in a Python that has kvpress.

It reads one job as JSON from its input, and prints the result as JSON.
"""

import json
import sys

import kvpress
import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache


class PlainTextPress(kvpress.KVzipPress):
    """KVzip leaves a chat template's first tokens unscored. These documents have no template."""

    def prepare(self, model, tokenizer):
        self.prefix_length = self.n_sink
        return super().prepare(model, tokenizer)


class MeasuredCache(DynamicCache):
    """Notes the most tokens that a layer held."""

    most = 0

    def update(self, *arguments, **options):
        keys, values = super().update(*arguments, **options)
        self.most = max(self.most, keys.shape[2])
        return keys, values


def masked_attention(module, query, keys, values, *_, scaling, **__):
    """kvpress only marks what it evicts, and its own way of hiding those keys can fail for many queries at once."""
    count = query.shape[2]
    total = keys.shape[2]
    visible = torch.ones(1, keys.shape[1], count, total, dtype=torch.bool).tril(total - count)
    _, heads, tokens = module.masked_key_indices
    visible[0, heads, :, tokens] = False
    visible = visible.repeat_interleave(query.shape[1] // keys.shape[1], 1)
    out = functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


@torch.no_grad()
def main(model, document, questions, memory):
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16, attn_implementation="sdpa")
    config = network.config
    layer_bytes = 2 * config.num_key_value_heads * config.head_dim * network.dtype.itemsize
    dense_bytes = len(document) * config.num_hidden_layers * layer_bytes
    press = PlainTextPress(compression_ratio=1 - memory / dense_bytes, kvzip_plus_normalization=True)
    cache = MeasuredCache()
    with press(network):
        network.model(input_ids=torch.tensor([document]), past_key_values=cache)
    # It scores a layer at a time, and only that layer also holds the repeated text.
    peak = dense_bytes + (cache.most - len(document)) * layer_bytes

    AttentionInterface.register("masked", masked_attention)
    network.set_attn_implementation("masked")
    losses = []
    for tokens, answer_start in questions:
        answer = torch.tensor(tokens[answer_start:])
        logits = network(
            torch.tensor([tokens[:-1]]), past_key_values=cache, logits_to_keep=len(answer)
        ).logits
        losses.append(functional.cross_entropy(logits[0].float(), answer, reduction="none"))
        cache.crop(len(document))
    print(json.dumps({"nbytes": memory, "peak_bytes": peak, "loss": torch.cat(losses).mean().item()}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
