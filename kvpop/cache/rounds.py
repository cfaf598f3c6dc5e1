"""The engine of a policy that scores all it holds: when a head is full, it empties `interval` slots at once."""

import torch
from torch import Tensor

from kvpop.cache.batch import Batch
from kvpop.cache.engine import Engine, LayerCall
from kvpop.cache.pieces import CallPiece, pieces_of
from kvpop.kernels import EMPTY, Requests
from kvpop.policy import CachedTokens, LayerRule, RoundPolicy


class RoundsEngine(Engine):
    """Runs a call in pieces that end at the rounds. A priority is the attention received.

    The host reads the requests back once a call, and all layers with the same slots share its pieces.
    """

    policy: RoundPolicy

    def _advance(self, index: int, batch: Batch, call: LayerCall) -> None:
        rule = self.rules[index]
        if not rule.is_scored:
            self._run(index, batch.requests, call)
            return
        for piece in batch.once(("pieces", rule.slots, rule.window), lambda: self._pieces(batch, rule)):
            if piece.due is not None:
                self._round(index, piece.due, piece)
            self._run(index, piece.group.requests, call)
            self._note_queries(index, piece, call.query)

    def _pieces(self, batch: Batch, rule: LayerRule) -> list[CallPiece]:
        on_host = batch.to(torch.device("cpu")).requests
        # Apart, so that a step's row is not filled up to a chunk's length.
        parts = (on_host.only_chunks(), on_host.only_steps())
        return [
            piece for part in parts for piece in pieces_of(part, rule, self.policy, self.pool.pages.device)
        ]

    def _round(self, index: int, requests: Requests, piece: CallPiece) -> None:
        """Empty the slots that the policy rates lowest, in each head of the `requests` that are due."""
        page = requests.page[:, None, None]
        rows = self._rows(index)
        stored_positions = self.layers[index].view("positions")
        oldest_first = rows[:, :1] + stored_positions[page, rows].argsort(-1)
        queries, query_positions = self._recent_queries(index, requests)
        cached = self._cached_tokens(index, requests, oldest_first, queries, query_positions, piece)

        worst_first = cached.bounded(self.policy.rate(cached)).argsort(dim=-1, stable=True)
        positions = cached.positions.gather(-1, worst_first)
        evicted = torch.arange(worst_first.shape[2], device=rows.device) < piece.freed[:, None, None]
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

    def _note_queries(self, index: int, piece: CallPiece, query: Tensor) -> None:
        """Enter a piece of `query` `[T, Hq, D]` in the policy's ring of them, or add to the attention received."""
        if self.policy.queries:
            token, page, place = piece.stored
            self._query_rings(index)[page, :, place] = query[token].float()
        if self.policy.sums_attention:
            requests = piece.group.requests
            rows = self._rows(index)
            offsets = torch.arange(requests.longest, device=query.device)
            query_positions = (requests.seen[:, None] + offsets).where(offsets < requests.count[:, None], -1)
            queries = piece.group.rows(query).transpose(1, 2)
            cached = self._cached_tokens(index, requests, rows, queries, query_positions, piece)
            received = cached.received + cached.attention().mean(2).sum(2)
            self.layers[index].view("priorities")[requests.page[:, None, None], rows] = received

    def _rows(self, index: int) -> Tensor:
        """Return the rows `[H, n]` of a layer's slots. Its heads are alike, and all slots are in full precision."""
        sizes = self.layers[index].slots.sizes
        return torch.arange(sum(sizes), device=self.pool.pages.device).view(len(sizes), -1)

    def _cached_tokens(
        self,
        index: int,
        requests: Requests,
        rows: Tensor,
        queries: Tensor,
        query_positions: Tensor,
        piece: CallPiece,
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
            last_position=piece.last_position,
        )
