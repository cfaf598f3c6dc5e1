"""The paged kernels in plain PyTorch, one token of one head at a time."""

import torch
from torch import Tensor

from kvpop.kernels.draws import random_draws
from kvpop.kernels.paged.arguments import NO_SLIDING_WINDOW, Attention, PagedLayer
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.paged.spec import EMPTY


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The twin of `kvpop.kernels.paged_step`."""
    unscored = torch.zeros(keys.shape[1], len(keys))
    paged_chunk(layer, requests, query, keys, values, out, unscored, 0)


def paged_chunk(
    layer: PagedLayer,
    requests: Requests,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    priorities: Tensor,
    delay: int,
) -> Tensor:
    """The twin of `kvpop.kernels.paged_chunk`."""
    window = layer.slots.window
    sliding_window = layer.attention.sliding_window or NO_SLIDING_WINDOW
    group = query.shape[1] // keys.shape[1]
    writes = layer.eviction != "frozen"
    ends = torch.zeros_like(priorities, dtype=torch.int32)
    for row, count in enumerate(requests.count.tolist()):
        start = int(requests.start[row])
        seen = int(requests.seen[row])
        protected = int(requests.protected[row])
        for head in range(keys.shape[1] if count else 0):
            fields = layer.head_fields(int(requests.page[row]), head)
            positions = fields["positions"]
            query_heads = slice(head * group, (head + 1) * group)
            attention = _attention_of(layer.attention, head, query_heads)
            if writes and not seen:
                positions.fill_(EMPTY)
            for index in range(count):
                now = seen + index
                token = start + index
                if writes:
                    ring = now % window
                    target = _target(
                        layer, head, fields["priorities"].tolist(), positions.tolist(), now, protected
                    )
                    _move(layer, attention, fields, ring, target)
                    fields["keys"][ring] = keys[token, head]
                    fields["values"][ring] = values[token, head]
                    fields["priorities"][ring] = 0
                    positions[ring] = now
                    if now >= delay:
                        fields["priorities"][(now - delay) % window] = priorities[head, token]

                visible = (positions != EMPTY) & (positions > now - sliding_window)
                cached_keys, cached_values = _vectors(layer, attention, fields)
                query_positions = torch.tensor([now], device=query.device)
                products = attention.up_to(now).products(
                    query[token, query_heads, None], query_positions, cached_keys[visible], positions[visible]
                )
                weights = attention.weights(products, visible[visible])
                out[token, query_heads] = (weights[:, 0] @ cached_values[visible]).to(out.dtype)
                ends[head, start + positions[visible & (positions >= seen)] - seen] = index + 1
    return ends


def _attention_of(attention: Attention, head: int, query_heads: slice) -> Attention:
    """Narrow a layer's attention to one KV head and its query heads."""
    if attention.sink_logits is not None:
        attention = attention._replace(sink_logits=attention.sink_logits[query_heads])
    if attention.smoothing:
        attention = attention._replace(smoothing=attention.smoothing.of_heads(head))
    return attention


def _move(layer: PagedLayer, attention: Attention, fields: dict[str, Tensor], ring: int, target: int) -> None:
    """Copy the token in the slot `ring` of a head's `fields` to the slot `target`."""
    quantizer = layer.slots.quantizer
    full_precision = len(fields["keys"])
    if quantizer and target >= full_precision:
        key = fields["keys"][ring]
        if attention.smoothing:
            key = attention.smoothing.smoothed(key, fields["positions"][ring] % attention.period)[0]
        codes, scales = quantizer.quantize(key, fields["values"][ring])
        fields["codes"][target - full_precision] = codes
        fields["scales"][target - full_precision] = scales
    else:
        fields["keys"][target] = fields["keys"][ring]
        fields["values"][target] = fields["values"][ring]
    fields["priorities"][target] = fields["priorities"][ring]
    fields["positions"][target] = fields["positions"][ring]


def _vectors(layer: PagedLayer, attention: Attention, fields: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return the keys and the values of all of a head's slots, each fp32 `[slots, D]`."""
    keys = fields["keys"].float()
    values = fields["values"].float()
    if layer.slots.quantizer is None:
        return keys, values
    rounded_keys, rounded_values = layer.slots.quantizer.dequantize(fields["codes"], fields["scales"])
    if attention.smoothing:
        positions = fields["positions"][len(keys) :] % attention.period
        rounded_keys = attention.smoothing.restored(rounded_keys, positions)
    return torch.cat([keys, rounded_keys]), torch.cat([values, rounded_values])


def _target(
    layer: PagedLayer, head: int, priorities: list[float], positions: list[int], now: int, protected: int
) -> int:
    """Return the slot for the token that leaves the ring. If it is evicted, that is its own slot."""
    ring = now % layer.slots.window
    kept = range(layer.slots.window, len(positions))
    oldest_visible = max(0, now - (layer.attention.sliding_window or NO_SLIDING_WINDOW) + 1)
    gated = layer.eviction == "gated"
    free = [slot for slot in kept if positions[slot] < oldest_visible]
    if positions[ring] == EMPTY or (gated and priorities[ring] < 0 and positions[ring] >= protected):
        return ring
    if free:
        return free[0] if gated else min(free, key=positions.__getitem__)
    if layer.streams is not None:
        priorities = random_draws(layer.streams[head].cpu(), now, torch.tensor(positions)).tolist()
    return min(
        [*kept, ring],
        key=lambda slot: (torch.inf if positions[slot] < protected else priorities[slot], positions[slot]),
    )
