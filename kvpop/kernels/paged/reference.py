"""The paged kernels in plain PyTorch, one token of one head at a time."""

import torch
from torch import Tensor

from kvpop.kernels.draws import random_draws
from kvpop.kernels.paged.arguments import EMPTY, NO_SLIDING_WINDOW, PagedLayer, Requests


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The twin of `kvpop.kernels.paged_step`."""
    unscored = torch.zeros(len(requests.table), keys.shape[1], 1)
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
    window = layer.window
    sliding_window = layer.attention.sliding_window or NO_SLIDING_WINDOW
    quantizer = layer.quantizer
    group = query.shape[1] // keys.shape[1]
    ends = torch.zeros_like(priorities, dtype=torch.int32)
    for row, (page, first, count, seen, protected) in enumerate(requests.table.tolist()):
        for head in range(keys.shape[1] if count else 0):
            slots = [view[page] for view in layer.head_views(keys, head)]
            held_keys, held_values, held_priorities, positions, *quantized = slots
            asking = slice(head * group, (head + 1) * group)
            attention = layer.attention
            if attention.sink_logits is not None:
                attention = attention._replace(sink_logits=attention.sink_logits[asking])
            smoothing = attention.smoothing and attention.smoothing.of_heads(head)
            if not seen:
                positions.fill_(EMPTY)
            for index in range(count):
                now = seen + index
                token = first + index
                ring = now % window
                target = _target(layer, head, held_priorities.tolist(), positions.tolist(), now, protected)
                if quantizer and target >= len(held_keys):
                    key = held_keys[ring]
                    if smoothing:
                        key = smoothing.smoothed(key, positions[ring] % attention.period)[0]
                    for field, entry in zip(
                        quantized, quantizer.quantize(key, held_values[ring]), strict=True
                    ):
                        field[target - len(held_keys)] = entry
                entering: list[Tensor | int] = [keys[token, head], values[token, head], 0, now]
                for field, new in zip(slots, entering, strict=False):
                    field[target : target + 1] = field[ring].clone()
                    field[ring] = new
                if now >= delay:
                    held_priorities[(now - delay) % window] = priorities[row, head, index]
                visible = (positions != EMPTY) & (positions > now - sliding_window)
                vectors = held_keys.float(), held_values.float()
                dequantized = list(
                    quantizer.dequantize(*quantized) if quantizer else (each[:0] for each in vectors)
                )
                if quantizer and smoothing:
                    dequantized[0] = smoothing.restored(
                        dequantized[0], positions[len(held_keys) :] % attention.period
                    )
                seen_keys, seen_values = (
                    torch.cat(both)[visible] for both in zip(vectors, dequantized, strict=True)
                )
                asked = torch.tensor([now], device=query.device)
                products = attention.products(
                    query[token, asking, None], asked, seen_keys, positions[visible]
                )
                weights = attention.weights(products, visible[visible])
                out[token, asking] = (weights[:, 0] @ seen_values).to(out.dtype)
                ends[row, head, positions[visible & (positions >= seen)] - seen] = index + 1
    return ends


def _target(
    layer: PagedLayer, head: int, priorities: list[float], positions: list[int], now: int, protected: int
) -> int:
    """Where the token that leaves the ring goes. If it is evicted, that is its own slot."""
    ring = now % layer.window
    kept = range(layer.window, len(positions))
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
