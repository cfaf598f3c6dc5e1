"""The engine of a policy that scores all it holds: when a head is full, it empties `interval` slots at once."""

import torch
from torch import Tensor

from kvpop.cache.batch import Group
from kvpop.cache.engine import Engine
from kvpop.kernels import EMPTY, Requests
from kvpop.policy import Held, RoundPolicy

# Bounds the attention weights that exist at once while they are summed.
_QUERIES_AT_ONCE = 128


class RoundsEngine(Engine):
    """Runs a call in pieces that end at the rounds, which the host works out. A priority is the attention received."""

    policy: RoundPolicy

    def _advance(self, index: int, group: Group, vectors: list[Tensor], hidden: Tensor, out: Tensor) -> None:
        rule = self.pool.layout.rules[index]
        policy = self.policy
        if not rule.is_scored:
            self._run(index, group.requests, vectors, out)
            return
        pages, first, left, seen, protected = group.requests.table.T
        freed = (rule.slots - rule.window + 1 - protected).clamp(max=policy.freed)
        while left.any():
            past = seen - rule.slots
            until_round = torch.where(past < 0, -past, freed - past % freed)
            count = until_round.minimum(left).clamp(max=_QUERIES_AT_ONCE)
            piece = Group(Requests(torch.stack([pages, first, count, seen, protected], 1), int(count.max())))
            if (due := (left > 0) & (past >= 0) & (past % freed == 0)).any():
                self._round(index, piece.requests.table[due], freed[due])
            self._run(index, piece.requests, vectors, out)
            self._note_queries(index, piece, *piece.rows(vectors[0]))
            first = first + count
            left = left - count
            seen = seen + count

    def _round(self, index: int, table: Tensor, freed: Tensor) -> None:
        pages = table[:, 0, None, None]
        now = table[:, 3, None]
        slots = self._slots(index)
        slots = slots[:, :1] + self.pool.read("positions", pages, slots).argsort(-1)
        ring = torch.arange(self.policy.queries, device=now.device)
        queries = self.pool.view("queries")[pages.flatten(), index] if len(ring) else ring
        asked = (now - 1 - (now - 1 - ring) % max(1, len(ring))).clamp(min=-1)
        held = self._held(index, table, slots, queries, asked)
        order = held.bounded(self.policy.rate(held)).argsort(dim=-1, stable=True)
        positions = held.positions.gather(-1, order)
        goes = torch.arange(order.shape[2]).to(freed) < freed[:, None, None]
        self.pool.write("positions", pages, slots.gather(-1, order), positions.masked_fill(goes, EMPTY))
        if self.policy.observer is not None:
            self.policy.observer(held.rule.layer, positions.where(goes, EMPTY), held.now.expand_as(positions))

    def _note_queries(self, index: int, piece: Group, queries: Tensor) -> None:
        """`queries` `[R, longest, Hq, D]` enter the policy's ring of them, or add to the attention received."""
        table = piece.requests.table
        offsets = torch.arange(queries.shape[1], device=queries.device)
        pages = table[:, 0]
        count = table[:, 2, None]
        asked = table[:, 3, None] + offsets
        if size := self.policy.queries:
            rows, newest = ((offsets < count) & (offsets >= count - size)).nonzero().T
            rings = self.pool.view("queries")[:, index]
            rings[pages[rows], :, asked[rows, newest] % size] = queries[rows, newest].float()
        if self.policy.sums_attention:
            slots = self._slots(index)
            held = self._held(index, table, slots, queries.transpose(1, 2), asked.where(offsets < count, -1))
            received = held.received + held.attention().mean(2).sum(2)
            self.pool.write("priorities", pages[:, None, None], slots, received)

    def _slots(self, index: int) -> Tensor:
        """`[H, n]`. A round needs a layer's heads to be alike."""
        starts = self.pool.bounds["priorities"][index, :-1, None]
        return starts + torch.arange(self.layers[index].sizes[0], device=starts.device)

    def _held(self, index: int, table: Tensor, slots: Tensor, queries: Tensor, asked: Tensor) -> Held:
        layout = self.pool.layout
        pages, _, _, now, protected = table[:, :, None, None].unbind(1)
        keys, values, received, positions = (
            self.pool.read(name, pages, slots) for name in layout.slot_fields
        )
        about = layout.rules[index], layout.attention[index], protected, now
        return Held(*about, keys, values, received, positions, queries, asked)
