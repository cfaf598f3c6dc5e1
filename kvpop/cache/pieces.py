"""Cuts a call into pieces that end where a head is full. The host works them out, from one copy of the requests."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Group
from kvpop.kernels import Requests
from kvpop.policy import LayerRule, RoundPolicy

# Bounds the attention weights that exist at once while they are summed.
_QUERIES_AT_ONCE = 128


class CallPiece(NamedTuple):
    """The requests' next tokens, up to their next round. Its tensors are on the device."""

    group: Group
    due: Requests | None
    """The requests that have a round before it."""
    freed: Tensor
    """How many slots each of those frees."""
    stored: Tensor
    """`[3, n]`: the token, the page and the place of each query that enters the policy's ring of them."""
    last_position: int


def pieces_of(
    requests: Requests, rule: LayerRule, policy: RoundPolicy, device: torch.device
) -> Iterator[CallPiece]:
    """`requests` are on the host."""
    page = requests.page
    protected = requests.protected
    start = requests.start
    seen = requests.seen
    remaining = requests.count
    freed = (rule.slots - rule.window + 1 - protected).clamp(max=policy.freed)

    def sent(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True)

    while remaining.any():
        # The first round comes when the head is full, and another after every `freed` tokens.
        since_full = seen - rule.slots
        until_round = torch.where(since_full < 0, -since_full, freed - since_full % freed)
        count = until_round.minimum(remaining).clamp(max=_QUERIES_AT_ONCE)
        piece = Requests.of(
            page=page,
            start=start.where(count > 0, 0),
            count=count,
            seen=seen,
            protected=protected,
            longest=int(count.max()),
        )
        is_due = (remaining > 0) & (since_full >= 0) & (since_full % freed == 0)
        yield CallPiece(
            group=Group.of(piece._replace(table=sent(piece.table))),
            due=piece._replace(table=sent(piece.table[is_due])) if is_due.any() else None,
            freed=sent(freed[is_due]),
            stored=sent(_stored_queries(piece, policy.queries)),
            last_position=int((seen + count).max()),
        )
        start = start + count
        seen = seen + count
        remaining = remaining - count


def _stored_queries(piece: Requests, size: int) -> Tensor:
    """List each request's last `size` queries."""
    offsets = torch.arange(piece.longest, device="cpu")
    count = piece.count[:, None]
    row, offset = ((offsets < count) & (offsets >= count - size)).nonzero().T
    return torch.stack(
        [piece.start[row] + offset, piece.page[row], (piece.seen[row] + offset) % max(1, size)]
    )
