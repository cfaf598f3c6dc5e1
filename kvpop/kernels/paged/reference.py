"""The paged kernels in plain PyTorch, one token of one head at a time."""

import torch
from torch import Tensor

from kvpop.kernels.draws import random_draws
from kvpop.kernels.paged.arguments import EMPTY, NO_HORIZON, PagedLayer, Requests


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
    bounds, window, horizon = layer.bounds.tolist(), layer.window, layer.attention.horizon or NO_HORIZON
    group, ends = query.shape[1] // keys.shape[1], torch.zeros_like(priorities, dtype=torch.int32)
    for row, (page, first, count, seen, protected) in enumerate(requests.table.tolist()):
        for head in range(keys.shape[1] if count else 0):
            slots = [view[page, bounds[head] : bounds[head + 1]] for view in layer.views(keys)]
            held_keys, held_values, held_priorities, positions = slots
            asking = slice(head * group, (head + 1) * group)
            attention = layer.attention
            if attention.sink_logits is not None:
                attention = attention._replace(sink_logits=attention.sink_logits[asking])
            if not seen:
                positions.fill_(EMPTY)
            for index in range(count):
                now, token = seen + index, first + index
                target = _target(layer, head, held_priorities.tolist(), positions.tolist(), now, protected)
                entering: list[Tensor | int] = [keys[token, head], values[token, head], 0, now]
                for field, new in zip(slots, entering, strict=True):
                    field[target] = field[now % window].clone()
                    field[now % window] = new
                if now >= delay:
                    held_priorities[(now - delay) % window] = priorities[row, head, index]
                visible = (positions != EMPTY) & (positions > now - horizon)
                products = query[token, asking, None].float() @ held_keys[visible].float().T
                weights = attention.weights(products, visible[visible])
                out[token, asking] = (weights[:, 0] @ held_values[visible].float()).to(out.dtype)
                ends[row, head, positions[visible & (positions >= seen)] - seen] = index + 1
    return ends


def _target(
    layer: PagedLayer, head: int, priorities: list[float], positions: list[int], now: int, protected: int
) -> int:
    """Where the token that leaves the ring goes. If it is evicted, that is its own slot."""
    ring, kept = now % layer.window, range(layer.window, len(positions))
    oldest_visible = max(0, now - (layer.attention.horizon or NO_HORIZON) + 1)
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
