"""Models, policies and the reference that tests of many modules share."""

import copy

import torch
from transformers import AttentionInterface

import kvpop
from kvpop.cache_config import CacheConfig, Placement, resolve
from kvpop.export import Export, ExportConfig, write_export
from kvpop.hf.configs import shape_of
from kvpop.hf.identity import describe
from kvpop.hf.layers import layer_attention, layer_devices
from kvpop.hf.spec import model_spec
from kvpop.kernels import Quantizer
from kvpop.policy import Budget
from kvpop.scorers import ScorerConfig, build_scorer

BUDGET, WINDOW = 32, 8


def tokens(length, seed=0, rows=1, device="cpu"):
    return torch.randint(3, 259, (rows, length), generator=torch.Generator().manual_seed(seed)).to(device)


def untrained_export(model, kind, folder, allocation=None, **options):
    backbone = describe(model)
    delay = (WINDOW - 1) * (kind == "mlstm")
    config = ScorerConfig(kind, width=16, memory_width=8, decay=0.995, **{"delay": delay, **options})
    torch.manual_seed(0)
    scorer = build_scorer(config, backbone.shape)
    budget = Budget(BUDGET, window=WINDOW, allocation=allocation)
    write_export(Export(ExportConfig(backbone=backbone, scorer=config, budget=budget), scorer), folder)
    return folder


def attach(model, policy, budget=BUDGET, **settings):
    return kvpop.attach(model, policy, budget, **{"window": WINDOW, "protect_prompt": False, **settings})


def budget_of(policy, shape, dtype=torch.float32, **settings):
    return resolve(policy, CacheConfig(**settings), Placement(shape, dtype)).budget


def held(cache):
    """Sorted positions, [layer][row][head], without the empty slots."""
    return [
        [[sorted(p for p in head if p >= 0) for head in row] for row in cache.positions(layer).tolist()]
        for layer in range(len(cache))
    ]


@torch.no_grad()
def feed(model, cache, input_ids, sizes):
    return torch.cat([model(part, **cache.as_argument()).logits for part in input_ids.split(sizes, 1)], 1)


@torch.no_grad()
def visibility(model, policy, input_ids, **settings):
    """Decode one row a token at a time: its logits, and what each query saw, [layers, kv_heads, S, S].

    A layer with fewer heads than others has each of them several times.
    """
    length, logits = input_ids.shape[1], []
    with attach(model, policy, **settings) as cache:
        heads = shape_of(model.config).kv_heads
        seen = torch.zeros(len(cache), heads, length, length + 1)
        for query in range(length):
            logits.append(feed(model, cache, input_ids[:, query : query + 1], 1))
            for layer in range(len(cache)):
                positions = cache.positions(layer)[0].cpu()
                positions = positions.repeat_interleave(heads // len(positions), 0)
                seen[layer, :, query].scatter_(1, positions % (length + 1), 1)
    return torch.cat(logits, 1), seen[..., :length].bool()


@torch.no_grad()
def masked_logits(model, input_ids, seen, period=None, bits=16):
    """One full pass in plain PyTorch, under the explicit mask `seen`.

    With a `period`, each key is rotated to its own distance from each query. Below 16 `bits`, tokens are rounded
    from the end of the window on.
    """
    positions = torch.arange(input_ids.shape[1], device=input_ids.device)
    asked = positions[:, None]
    spec = model_spec(model.config)
    numbers = {layer.index: number for number, layer in enumerate(spec.layers)}
    numbers |= {borrower.index: borrower.lender for borrower in spec.borrowers}

    def attention(module, query, keys, values, attention_mask, scaling, **kwargs):
        layer, group = numbers[module.layer_idx], query.shape[1] // keys.shape[1]
        if model.config.model_type == "glm4":
            order = [*range(0, 8, 2), *range(1, 8, 2), *range(8, 16)]
            query, keys = query[..., order], keys[..., order]
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        mask = seen[layer].repeat_interleave(query.shape[1] // len(seen[layer]), 0).to(query.device)
        rope = layer_attention(model.get_decoder(), model_spec(model.config), layer_devices(model))[
            layer
        ].rope
        wrapped = positions % period if period else positions
        keys = rope.rotated(keys, wrapped - positions) if period else keys

        def logits(keys):
            if not period:
                return query @ keys.mT * scaling
            distances = asked.minimum(positions - positions % (period // 2) + period - 1) - positions
            each = keys[:, :, None].expand(-1, -1, len(asked), -1, -1)
            return (query[..., None, :] * rope.rotated(each, asked - distances - wrapped)).sum(-1) * scaling

        rounded_keys, rounded_values = keys, values
        if bits < 16:
            rounded_keys, rounded_values = Quantizer(bits, 0).dequantize(
                *Quantizer(bits, 0).quantize(keys, values)
            )
        sinks = 0 if shape_of(model.config).sliding_windows[layer] else 4
        plain = (asked - positions < WINDOW) | (positions < sinks)
        scores = logits(keys).where(plain, logits(rounded_keys))
        if cap := kwargs.get("softcap"):
            scores = (scores / cap).tanh() * cap
        nothing = (
            torch.zeros_like(scores[..., :1])
            + getattr(module, "sinks", scores.new_full([1], -torch.inf))[:, None, None]
        )
        weights = torch.cat([scores.masked_fill(~mask, -torch.inf), nothing], -1).softmax(-1)[..., :-1]
        return ((weights * plain) @ values + (weights * ~plain) @ rounded_values).transpose(1, 2), None

    AttentionInterface.register("masked", attention)
    twin = copy.deepcopy(model)
    twin.get_decoder().set_attn_implementation("masked")
    return twin(input_ids, use_cache=False).logits


def reference(model, policy, input_ids, **settings):
    return masked_logits(model, input_ids, visibility(model, policy, input_ids, **settings)[1])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def greedy(model, cache, input_ids, steps=12, **options):
    """The tokens, and the logits that chose the new ones."""
    options.setdefault("attention_mask", torch.ones_like(input_ids))
    output = model.generate(
        input_ids,
        max_new_tokens=steps,
        min_new_tokens=steps,
        return_dict_in_generate=True,
        output_logits=True,
        **(cache.as_argument() if cache is not None else {}),
        **{"disable_compile": True, **options},
    )
    return output.sequences, torch.stack(output.logits, 1)


def fit(argv):
    """The `Run` of `kvpop fit`."""
    from kvpop.cli.fit import parse_config
    from kvpop.train import run

    return run.fit(parse_config(argv))
