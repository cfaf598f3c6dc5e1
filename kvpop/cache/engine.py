"""Attention through a pool of pages, for a policy that frees one slot for each token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Batch, Group
from kvpop.cache.pool import Pool
from kvpop.cache.replay import Replay
from kvpop.cache.rings import Rings
from kvpop.kernels import EMPTY, Attention, PagedLayer, Requests, new_output, paged_chunk, paged_step
from kvpop.policy import Eviction, Evictor, LayerRule, Tokens

Observer = Callable[[int, Tensor, Tensor], None]
"""Is told of a chunk's evictions: the layer, positions `[b, H, n]` (-1 for none), and the position of each end."""


class LayerCall(NamedTuple):
    """One layer's tensors for all of a call's tokens. `Engine.attend` gives their shapes."""

    query: Tensor
    keys: Tensor
    values: Tensor
    hidden: Tensor
    out: Tensor
    replays: list[Replay] | None = None
    """Where to note the kernels' calls, if other layers will make them again."""


class _Unscored(NamedTuple):
    """One layer's new tokens, each `[R, longest, ...]`."""

    keys: Tensor
    values: Tensor
    hidden: Tensor


class Engine:
    """Call `attend` for each of the pool's layers in turn, with gradients off. The host reads nothing back.

    `rules` and `attention` have an entry for each of the pool's layers. An `index` counts from the first of those.
    """

    def __init__(
        self,
        pool: Pool,
        policy: Evictor,
        rules: Sequence[LayerRule],
        attention: Sequence[Attention],
        observer: Observer | None = None,
    ) -> None:
        self.policy = policy
        self.rules = rules
        self.attention = attention
        self.observer = observer
        self.first_layer = rules[0].layer
        self._policy_state = [name for name in pool.spec.state if name not in self.own_state()]
        self.use(pool)

    @staticmethod
    def own_state() -> dict[str, Tensor]:
        """Return what this kind of engine keeps in a page beside the policy's state: one layer's part, all zeros."""
        return {}

    def use(self, pool: Pool) -> None:
        """Work in another pool, whose spec may differ."""
        device = pool.pages.device
        self.pool = pool
        self.layers = [self._paged_layer(index) for index in range(len(self.rules))]
        self._pending: list[_Unscored] = []
        # By a lender's index, its replays for each borrower that is still to come. The last one frees them.
        self._loans: dict[int, list[list[Replay]]] = {}
        self.rings = Rings(pool.spec, device)
        self.move(pool.pages)

    def move(self, pages: Tensor) -> None:
        """Work in other pages of the same spec. All else stays where it is, since CUDA graphs hold its addresses."""
        self.pool.pages = pages
        self.layers = [layer._replace(pages=pages) for layer in self.layers]
        # A promise to the compiler, which lets a CUDA graph write to the pages.
        torch._dynamo.mark_static_address(pages)

    def attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, batch: Batch
    ) -> Tensor:
        """Score a layer's new tokens, evict, attend and write them to their pages.

        `query` and the result are `[T, Hq, D]`, `keys` and `values` `[T, H, D]`, and `hidden` `[T, hidden_size]`.
        """
        index = layer - self.first_layer
        # Autocast may have been switched since the pages were made.
        dtype = self.layers[index].slots.dtype
        cast_query = query.to(dtype)
        call = LayerCall(cast_query, keys.to(dtype), values.to(dtype), hidden, out=new_output(cast_query))
        borrowers = self.rules[index].borrowers
        replays: list[Replay] = []
        for group in batch.groups:
            lends_chunk = borrowers and group.requests.longest > 1
            self._advance(
                index, group.to(query.device), call._replace(replays=replays) if lends_chunk else call
            )
        if replays:
            self._loans[index] = [replays] * borrowers
        return call.out.to(query.dtype)

    def attend_borrowed(self, lender: int, query: Tensor, batch: Batch) -> Tensor:
        """Attend to the tokens that the layer `lender` saw at each query, and change no page.

        Call it once for each of the lender's borrowers, after its `attend` of the same `batch`. `query` and the result
        are `[T, Hq, D]`.
        """
        index = lender - self.first_layer
        layer = self.layers[index]
        cast_query = query.to(layer.pages.device, layer.slots.dtype)
        out = new_output(cast_query)
        steps = [group for group in batch.groups if group.requests.longest == 1]
        for group in steps:
            # After a step, the page holds just what its query saw.
            unused = cast_query.new_empty(len(query), len(layer.slots.sizes), layer.slots.head_dim)
            requests = group.requests.to(out.device)
            paged_step(layer._replace(eviction="frozen"), requests, cast_query, unused, unused, out)
        if len(steps) < len(batch.groups):
            for replay in self._loans[index].pop():
                replay.attend(cast_query, out)
        return out.to(query)

    def _paged_layer(self, index: int) -> PagedLayer:
        device = self.pool.pages.device
        rule = self.rules[index]
        slots = self.pool.spec.layers[index]
        streams = self.policy.streams(rule.layer)
        eviction = self.policy.eviction if rule.is_scored else Eviction.RANKED
        return PagedLayer(
            pages=self.pool.pages,
            slots=slots,
            segments=slots.segments(device),
            attention=self.attention[index],
            streams=None if streams is None else streams.to(device),
            eviction=eviction.value,
        )

    def _advance(self, index: int, group: Group, call: LayerCall) -> None:
        """Take one group's tokens through one layer."""
        requests = group.requests
        new_tokens = _Unscored(*group.rows(call.keys, call.values, call.hidden))
        if requests.longest > 1:
            is_scored = self.rules[index].is_scored
            heads = call.keys.shape[1]
            priorities = self._score([new_tokens], group, index)[0, :, :heads] if is_scored else None
            self._run(index, requests, call, priorities)
            return

        self._run(index, requests, call)
        # No token is judged in the step that writes it, so all layers are scored together, after the last.
        # An interrupted step may have left entries behind, which this one replaces.
        self._pending[index:] = [new_tokens]
        if index == len(self.layers) - 1:
            self._score_step(group)

    def _score_step(self, group: Group) -> None:
        """Score a step's pending tokens in all layers, and write the priorities into the rings."""
        requests = group.requests
        priorities = self.rings.by_head(self._score(self._pending, group, first_index=0))
        # With a delay, this step's score belongs to an earlier token, which is still in the ring.
        scored_position = requests.seen[:, None] - self.policy.delay
        rows = self.rings.rows("priorities", slice(0, len(self.layers)), scored_position)
        self._write("priorities", requests.page[:, None], rows, priorities, requests.count)
        self._pending.clear()

    def _run(self, index: int, requests: Requests, call: LayerCall, priorities: Tensor | None = None) -> None:
        """Evict, attend and write. Without `priorities` `[R, H, longest]`, the new tokens get 0."""
        layer = self.layers[index]
        if requests.longest == 1:
            if call.replays is not None:
                call.replays.append(Replay.before(layer, requests, call.keys, call.values))
            paged_step(layer, requests, call.query, call.keys, call.values, call.out)
            return

        delay = self.policy.delay
        if priorities is None:
            size = (len(requests.table), len(layer.slots.sizes), requests.longest)
            priorities = call.out.new_zeros(size, dtype=layer.slots.fields["priorities"].dtype)
            delay = 0
        priorities = priorities.to(call.out.device)
        if call.replays is not None:
            call.replays.append(Replay.before(layer, requests, call.keys, call.values, priorities, delay))
        ends = paged_chunk(layer, requests, call.query, call.keys, call.values, call.out, priorities, delay)

        if self.observer is not None:
            seen = requests.seen[:, None, None]
            positions = seen + torch.arange(requests.longest, device=seen.device)
            evicted = ends < requests.count[:, None, None]
            self.observer(self.first_layer + index, positions.where(evicted, EMPTY), seen + ends)

    def _score(self, new_tokens: list[_Unscored], group: Group, first_index: int) -> Tensor:
        """Return the priorities `[layers, R, H, longest]` of consecutive layers, and update the policy's state."""
        requests = group.requests
        indices = slice(first_index, first_index + len(new_tokens))
        layers = self._policy_inputs(new_tokens, group, indices)

        page = requests.page
        state_rows = torch.arange(first_index, first_index + len(new_tokens), device=page.device)[:, None]
        state = {}
        for name in self._policy_state:
            stored = self.pool.read(name, page, state_rows)
            # A request that has seen nothing may have a dirty page.
            state[name] = stored.where(_by_request(requests.seen, stored) > 0, 0)
        priorities = self.policy.prioritize(layers, state)
        for name, tensor in state.items():
            self._write(name, page, state_rows, tensor, requests.count)

        # Rounded here, so that a token meets the same priorities within a chunk as it would in the page.
        dtype = self.pool.spec.regions["priorities"].dtype
        if priorities.dtype == dtype:
            return priorities
        limits = torch.finfo(dtype)
        return priorities.clamp(limits.min, limits.max).to(dtype)

    def _policy_inputs(self, new_tokens: list[_Unscored], group: Group, indices: slice) -> list[Tokens]:
        """Arrange the new tokens of the layers at `indices` as a policy takes them."""
        requests = group.requests
        seen = requests.seen[:, None, None]
        # Filler repeats a row's last position.
        last_offset = requests.count[:, None, None] - 1
        offsets = torch.arange(requests.longest, device=seen.device).minimum(last_offset)
        positions = (seen + offsets).clamp(min=0).int()
        counts = None if group.regular or requests.longest == 1 else requests.count

        layers = []
        for layer, new in enumerate(new_tokens, self.first_layer + indices.start):
            keys = new.keys.transpose(1, 2)
            values = new.values.transpose(1, 2)
            each_head = positions.expand(keys.shape[:3])
            layers.append(Tokens(layer, keys, values, each_head, new.hidden, counts=counts))

        if delay := self.policy.delay:
            # The first `delay` of the lagged tokens came before this call, and are still in the ring.
            earlier = positions[:, 0, :delay] - delay
            ring_keys = self.rings.vectors(self.pool, "keys", indices, requests.page, earlier)
            ring_values = self.rings.vectors(self.pool, "values", indices, requests.page, earlier)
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
