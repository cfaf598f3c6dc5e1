"""Asks a policy for the priorities of a call's new tokens, and keeps its state in the pages."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Batch, Group
from kvpop.cache.pool import Pool
from kvpop.cache.rings import Rings
from kvpop.kernels import PagedLayer, uses_triton
from kvpop.policy import Evictor, FlatTokens, Tokens


class NewTokens(NamedTuple):
    """What a policy may read of one layer's new tokens: `[T, ...]`, or in a group's rows `[R, longest, ...]`."""

    keys: Tensor
    values: Tensor
    hidden: Tensor


class Scoring:
    """Serves the layers of one pool. An `index` counts from the `first_layer`.

    Args:
        state: The names of the policy's part of a page.
    """

    def __init__(self, pool: Pool, policy: Evictor, first_layer: int, state: Sequence[str]) -> None:
        self.pool = pool
        self.policy = policy
        self.first_layer = first_layer
        self._state = state
        self._rings = Rings(pool.spec, pool.pages.device)
        self._pending: list[NewTokens] = []

    def of_chunk(self, index: int, layer: PagedLayer, batch: Batch, new: NewTokens) -> Tensor:
        """Return the priorities `[H, T]` of one layer, for all requests of a call."""
        tokens, heads = new.keys.shape[:2]
        if uses_triton(new.keys) and self.policy.has_kernels(new.keys.device):
            state = {name: self.pool.view(name)[:, index] for name in self._state}
            flat = FlatTokens(
                self.first_layer + index, layer, batch.requests, *batch.places(tokens), *new, state
            )
            return self.policy.prioritize_flat(flat)[:heads]

        if self.policy.is_tokenwise:
            positions = batch.places(tokens).position.expand(1, heads, tokens)
            keys = new.keys.transpose(0, 1)[None]
            values = new.values.transpose(0, 1)[None]
            one_row = Tokens(self.first_layer + index, keys, values, positions, new.hidden[None])
            return self._rounded(self.policy.prioritize([one_row], {}))[0, 0, :heads]

        priorities = new.keys.new_zeros(heads, tokens + 1, dtype=layer.slots.fields["priorities"].dtype)
        for group in batch.groups():
            by_row = self._of_rows([self._rows(group, new)], group, index)[0, :, :heads]
            group.put(priorities.T, by_row.transpose(1, 2))
        return priorities[:, :tokens]

    def note_step(self, index: int, batch: Batch, new: NewTokens) -> None:
        """Take a layer's tokens of a step. None is judged in that step, so all are scored together, after the last."""
        group = batch.whole()
        # An interrupted step may have left entries behind, which this one replaces.
        self._pending[index:] = [self._rows(group, new)]
        layers = len(self.pool.spec.layers)
        if index < layers - 1:
            return
        requests = group.requests
        priorities = self._rings.by_head(self._of_rows(self._pending, group, first_index=0))
        # With a delay, this step's score belongs to an earlier token, which is still in the ring.
        scored_position = requests.seen[:, None] - self.policy.delay
        rows = self._rings.rows("priorities", slice(0, layers), scored_position)
        self._write("priorities", requests.page[:, None], rows, priorities, requests.count)
        self._pending.clear()

    def _rows(self, group: Group, new: NewTokens) -> NewTokens:
        """Copy only what the policy reads. The rest has a width of 0."""
        size = (len(group.requests.table), group.requests.longest)
        is_read = (self.policy.reads_vectors, self.policy.reads_vectors, self.policy.reads_hidden)
        return NewTokens(
            *(
                group.rows(flat) if read else flat.new_empty(*size, *flat.shape[1:-1], 0)
                for flat, read in zip(new, is_read, strict=True)
            )
        )

    def _of_rows(self, new_tokens: list[NewTokens], group: Group, first_index: int) -> Tensor:
        """Return the priorities `[layers, R, H, longest]` of consecutive layers, and update the policy's state."""
        requests = group.requests
        indices = slice(first_index, first_index + len(new_tokens))
        layers = self._policy_inputs(new_tokens, group, indices)

        page = requests.page
        state_rows = torch.arange(first_index, first_index + len(new_tokens), device=page.device)[:, None]
        state = {}
        for name in self._state:
            stored = self.pool.read(name, page, state_rows)
            # A request that has seen nothing may have a dirty page.
            state[name] = stored.where(_by_request(requests.seen, stored) > 0, 0)
        priorities = self.policy.prioritize(layers, state)
        for name, tensor in state.items():
            self._write(name, page, state_rows, tensor, requests.count)
        return self._rounded(priorities)

    def _rounded(self, priorities: Tensor) -> Tensor:
        """Give them the page's dtype, so that a token meets the same priorities within a chunk as it would there."""
        dtype = self.pool.spec.regions["priorities"].dtype
        priorities = priorities.to(self.pool.pages.device)
        if priorities.dtype == dtype:
            return priorities
        limits = torch.finfo(dtype)
        return priorities.clamp(limits.min, limits.max).to(dtype)

    def _policy_inputs(self, new_tokens: list[NewTokens], group: Group, indices: slice) -> list[Tokens]:
        """Arrange the new tokens of the layers at `indices` as a policy takes them."""
        requests = group.requests
        seen = requests.seen[:, None, None]
        # Filler repeats a row's last position.
        last_offset = requests.count[:, None, None] - 1
        offsets = torch.arange(requests.longest, device=seen.device).minimum(last_offset)
        positions = (seen + offsets).clamp(min=0).int()
        counts = None if group.tokens is None or requests.longest == 1 else requests.count

        layers = []
        for layer, new in enumerate(new_tokens, self.first_layer + indices.start):
            keys = new.keys.transpose(1, 2)
            values = new.values.transpose(1, 2)
            each_head = positions.expand(keys.shape[:3])
            layers.append(Tokens(layer, keys, values, each_head, new.hidden, counts=counts))

        if delay := self.policy.delay:
            # The first `delay` of the lagged tokens came before this call, and are still in the ring.
            earlier = positions[:, 0, :delay] - delay
            ring_keys = self._rings.vectors(self.pool, "keys", indices, requests.page, earlier)
            ring_values = self._rings.vectors(self.pool, "values", indices, requests.page, earlier)
            for tokens, earlier_keys, earlier_values in zip(layers, ring_keys, ring_values, strict=True):
                lagged_keys = torch.cat([earlier_keys, tokens.keys[:, :, :-delay]], 2)
                lagged_values = torch.cat([earlier_values, tokens.values[:, :, :-delay]], 2)
                tokens.lagged = (lagged_keys, lagged_values)
        return layers

    def _write(self, name: str, page: Tensor, rows: Tensor, data: Tensor, count: Tensor) -> None:
        """Write `data` `[layers or heads, R, ...]`. A request whose `count` of tokens is 0 keeps what it had."""
        stored = self.pool.read(name, page, rows)
        has_tokens = _by_request(count, stored) > 0
        self.pool.write(name, page, rows, data.to(stored.device).where(has_tokens, stored))


def _by_request(column: Tensor, like: Tensor) -> Tensor:
    """Shape a `column` `[R]` to broadcast against `like` `[layers, R, ...]`."""
    return column.view(-1, *[1] * (like.ndim - 2))
