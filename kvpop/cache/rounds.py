"""The engine of a policy that scores all it holds: when a head is full, it empties `interval` slots at once."""

import torch
from torch import Tensor

from kvpop.cache.batch import Group
from kvpop.cache.engine import Engine, LayerCall
from kvpop.kernels import EMPTY, Requests
from kvpop.policy import CachedTokens, RoundPolicy

# Bounds the attention weights that exist at once while they are summed.
_QUERIES_AT_ONCE = 128


class RoundsEngine(Engine):
    """Runs a call in pieces that end at the rounds, which the host works out. A priority is the attention received."""

    policy: RoundPolicy

    def _advance(self, index: int, group: Group, call: LayerCall) -> None:
        rule = self.rules[index]
        requests = group.requests
        if not rule.is_scored:
            self._run(index, requests, call)
            return
        page = requests.page
        protected = requests.protected
        start = requests.start
        seen = requests.seen
        remaining = requests.count
        freed = (rule.slots - rule.window + 1 - protected).clamp(max=self.policy.freed)
        while remaining.any():
            # The first round comes when the head is full, and another after every `freed` tokens.
            since_full = seen - rule.slots
            until_round = torch.where(since_full < 0, -since_full, freed - since_full % freed)
            count = until_round.minimum(remaining).clamp(max=_QUERIES_AT_ONCE)
            piece = Requests.of(
                page=page, start=start, count=count, seen=seen, protected=protected, longest=int(count.max())
            )
            due = (remaining > 0) & (since_full >= 0) & (since_full % freed == 0)
            if due.any():
                self._round(index, piece._replace(table=piece.table[due]), freed[due])
            self._run(index, piece, call)
            (queries,) = Group(piece).rows(call.query)
            self._note_queries(index, piece, queries)
            start = start + count
            seen = seen + count
            remaining = remaining - count

    def _round(self, index: int, requests: Requests, freed: Tensor) -> None:
        """Empty the `freed` `[R]` slots that the policy rates lowest, in each head of each request."""
        page = requests.page[:, None, None]
        rows = self._rows(index)
        stored_positions = self.layers[index].view("positions")
        oldest_first = rows[:, :1] + stored_positions[page, rows].argsort(-1)
        queries, query_positions = self._recent_queries(index, requests)
        cached = self._cached_tokens(index, requests, oldest_first, queries, query_positions)

        worst_first = cached.bounded(self.policy.rate(cached)).argsort(dim=-1, stable=True)
        positions = cached.positions.gather(-1, worst_first)
        evicted = torch.arange(worst_first.shape[2]).to(freed) < freed[:, None, None]
        rows = oldest_first.gather(-1, worst_first)
        stored_positions[page, rows] = positions.masked_fill(evicted, EMPTY)
        if self.observer is not None:
            self.observer(cached.rule.layer, positions.where(evicted, EMPTY), cached.now.expand_as(positions))

    def _recent_queries(self, index: int, requests: Requests) -> tuple[Tensor, Tensor]:
        """Return the policy's ring of queries `[R, Hq, m, D]`, and their positions `[R, m]`, -1 for none."""
        size = self.policy.queries
        newest = requests.seen[:, None] - 1
        ring = torch.arange(size, device=newest.device)
        positions = (newest - (newest - ring) % max(1, size)).clamp(min=-1)
        queries = self._query_rings(index)[requests.page] if size else ring
        return queries, positions

    def _query_rings(self, index: int) -> Tensor:
        """Return a view `[pages, Hq, m, D]`. The policy's state has room for the widest heads of any layer."""
        return self.pool.view("queries")[:, index, ..., : self.layers[index].slots.head_dim]

    def _note_queries(self, index: int, requests: Requests, queries: Tensor) -> None:
        """Enter `queries` `[R, longest, Hq, D]` in the policy's ring of them, or add to the attention received."""
        offsets = torch.arange(queries.shape[1], device=queries.device)
        count = requests.count[:, None]
        is_real = offsets < count
        positions = requests.seen[:, None] + offsets
        if size := self.policy.queries:
            request, token = (is_real & (offsets >= count - size)).nonzero().T
            rings = self._query_rings(index)
            rings[requests.page[request], :, positions[request, token] % size] = queries[
                request, token
            ].float()
        if self.policy.sums_attention:
            rows = self._rows(index)
            query_positions = positions.where(is_real, -1)
            cached = self._cached_tokens(index, requests, rows, queries.transpose(1, 2), query_positions)
            received = cached.received + cached.attention().mean(2).sum(2)
            self.layers[index].view("priorities")[requests.page[:, None, None], rows] = received

    def _rows(self, index: int) -> Tensor:
        """Return the rows `[H, n]` of a layer's slots. Its heads are alike, and all slots are in full precision."""
        sizes = self.layers[index].slots.sizes
        return torch.arange(sum(sizes), device=self.pool.pages.device).view(len(sizes), -1)

    def _cached_tokens(
        self, index: int, requests: Requests, rows: Tensor, queries: Tensor, query_positions: Tensor
    ) -> CachedTokens:
        """Copy the tokens in `rows` `[R or none, H, n]` out of the pages, for the policy to rate."""
        page = requests.page[:, None, None]
        layer = self.layers[index]
        return CachedTokens(
            rule=self.rules[index],
            layer_attention=self.attention[index],
            protected=requests.protected[:, None, None],
            now=requests.seen[:, None, None],
            keys=layer.view("keys")[page, rows],
            values=layer.view("values")[page, rows],
            received=layer.view("priorities")[page, rows],
            positions=layer.view("positions")[page, rows],
            queries=queries,
            query_positions=query_positions,
        )
