"""kvpress's presses and transformers' quantized cache, for measure.py. It runs in a Python that has kvpress and hqq.

It reads one job as JSON from its argument, and prints a JSON line for each cache. The model runs in fp32, which is
quicker on many CPUs and spares the peers bf16's rounding, but each float that they store counts as 2 bytes.
"""

import json
import sys
from collections import defaultdict
from itertools import product
from statistics import fmean

import kvpress
import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache, QuantizedCache

# Each piece of so many scored tokens follows a compression of all before it, and is itself held free of charge.
PIECE = 64
# Some presses are made for a question that comes later, and would drop the newest tokens. All get kvpop's window.
WINDOW = 32
PRESSES = {
    "AdaKV Expected Attention": lambda: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(epsilon=1e-2)),
    "AdaKV SnapKV": lambda: kvpress.AdaKVPress(kvpress.SnapKVPress()),
    "AdaKV Compactor": lambda: kvpress.AdaKVPress(kvpress.CompactorPress()),
    "TOVA": kvpress.TOVAPress,
}


def masked_attention(module, query, keys, values, *_, scaling, **__):
    """AdaKV only marks what it evicts. kvpress's own way of hiding those keys can fail for many queries at once."""
    count = query.shape[2]
    total = keys.shape[2]
    visible = torch.ones(1, keys.shape[1], count, total, dtype=torch.bool).tril(total - count)
    if (evicted := getattr(module, "masked_key_indices", None)) is not None:
        visible[0, evicted[1], :, evicted[2]] = False
    visible = visible.repeat_interleave(query.shape[1] // keys.shape[1], 1)
    out = functional.scaled_dot_product_attention(
        query, keys, values, visible, scale=scaling, enable_gqa=True
    )
    return out.transpose(1, 2), None


def stored_bytes(cache):
    packed = [part for layer in cache.layers for part in (layer._quantized_keys, layer._quantized_values)]
    return sum(codes.nbytes + 2 * (meta["scale"].numel() + meta["zero"].numel()) for codes, meta in packed)


@torch.no_grad()
def main(model, tokens, scored, sizes):
    torch.manual_seed(0)  # Compactor projects the keys at random
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="sdpa")
    tokens = torch.tensor([tokens])
    layers = [layer.self_attn for layer in network.model.layers]
    inputs = {}
    for layer in layers:
        # As kvpress does when it attaches a press.
        layer.rotary_emb = network.model.rotary_emb
    hooks = [
        layer.register_forward_pre_hook(
            lambda module, _, kwargs: inputs.update({module: kwargs}), with_kwargs=True
        )
        for layer in layers
    ]
    dense = network(tokens, logits_to_keep=scored)
    for hook in hooks:
        hook.remove()
    AttentionInterface.register("masked", masked_attention)
    network.set_attn_implementation("masked")
    found = defaultdict(list)
    first = tokens.shape[1] - scored

    def note(name, size, cut, cache):
        positions = torch.arange(cut, cut + PIECE)[None]
        logits = network(tokens[:, cut : cut + PIECE], position_ids=positions, past_key_values=cache).logits
        expected = dense.logits[:, cut - first :][:, :PIECE].float().log_softmax(-1)
        kl = (expected.exp() * (expected - logits.float().log_softmax(-1))).sum(-1).mean().item()
        found[name, size[0]].append((kl, size[1]))
        for layer in layers:
            layer.masked_key_indices = None

    for cut in range(first, tokens.shape[1], PIECE):
        held = [(layer.keys[:, :, :cut], layer.values[:, :, :cut]) for layer in dense.past_key_values.layers]
        dense_bytes = sum(2 * (keys.numel() + values.numel()) for keys, values in held)
        for name, make in PRESSES.items():
            press = make()
            scores = {}
            scorer = getattr(press, "press", press)
            press.post_init_from_model(network)
            for layer, pair in zip(layers, held, strict=True):
                angles = tuple(each[:, :cut] for each in inputs[layer]["position_embeddings"])
                hidden = inputs[layer]["hidden_states"][:, :cut]
                scorer.compression_ratio = 1 - sizes[len(sizes) // 2] / dense_bytes
                scores[layer] = scorer.score(layer, hidden, *pair, None, {"position_embeddings": angles})
                scores[layer][..., -WINDOW:] = scores[layer].max() + 1
            # Scored once for all sizes, so Compactor blends its two scores as it would for the middle one.
            scorer.score = lambda layer, *_, scores=scores: scores[layer].clone()
            for size in sizes:
                scorer.compression_ratio = 1 - size / dense_bytes
                cache = DynamicCache()
                for index, (layer, pair) in enumerate(zip(layers, held, strict=True)):
                    cache.update(*press.compress(layer, None, *pair, None, {}), index)
                note(f"kvpress {name}", (size, size), cut, cache)
        for bits, axis in product((2, 4), (0, 1)):
            cache = QuantizedCache("hqq", network.config, nbits=bits, axis_key=axis, axis_value=1)
            for index, pair in enumerate(held):
                cache.update(*pair, index)
            note(f"transformers quantized, keys on axis {axis}", (bits, stored_bytes(cache)), cut, cache)
    for (name, setting), pieces in found.items():
        kls, nbytes = zip(*pieces, strict=True)
        print(json.dumps({"cache": name, "setting": setting, "nbytes": max(nbytes), "kl": fmean(kls)}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
