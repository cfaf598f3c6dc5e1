"""Attention through a pool of pages, for a policy that frees one slot for each token."""

import torch
from torch import Tensor

from kvpop.cache.batch import Batch, Group
from kvpop.cache.pool import Pool
from kvpop.kernels import EMPTY, PagedLayer, Requests, new_output, paged_chunk, paged_step
from kvpop.policy import Eviction, Policy, Tokens


class Engine:
    """Call `attend` for each of the pool's layers in turn, with gradients off. The host reads nothing back."""

    def __init__(self, pool: Pool, policy: Policy) -> None:
        self.policy = policy
        self.first_layer = pool.layout.rules[0].layer
        self.use(pool)

    def use(self, pool: Pool) -> None:
        layout = pool.layout
        device = pool.memory.device
        self.pool = pool
        self.layers = []
        self._unscored: list[tuple[Tensor, ...]] = []
        self._windows = torch.tensor(layout.windows, device=device)[:, None, None, None]
        for index, attention in enumerate(layout.attention):
            streams = self.policy.streams(self.first_layer + index)
            streams = None if streams is None else streams.to(device)
            eviction = (self.policy.eviction if layout.is_scored[index] else Eviction.RANKED).value
            bounds = pool.bounds["priorities"][index]
            place = layout.offsets(index), bounds - bounds[0], layout.sizes[index], layout.windows[index]
            self.layers.append(
                PagedLayer(pool.memory, *place, streams, eviction, attention, layout.quantizers[index])
            )
        self.move(pool.memory)

    def move(self, memory: Tensor) -> None:
        """To other pages of the same layout. All else stays where it is, since CUDA graphs hold its addresses."""
        self.pool.memory = memory
        self.layers = [layer._replace(memory=memory) for layer in self.layers]
        # A promise to the compiler, which lets a CUDA graph write to the pages.
        torch._dynamo.mark_static_address(memory)

    def attend(
        self, layer: int, query: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, batch: Batch
    ) -> Tensor:
        """`query` and the result are `[T, Hq, D]`, `keys` and `values` `[T, H, D]`, `hidden` `[T, hidden_size]`."""
        vectors = [self.pool.layout.store.encode(each) for each in (query, keys, values)]
        out = new_output(vectors[0])
        for group in batch.groups:
            self._advance(layer - self.first_layer, group.to(query.device), vectors, hidden, out)
        return out.to(query.dtype)

    def _advance(self, index: int, group: Group, vectors: list[Tensor], hidden: Tensor, out: Tensor) -> None:
        requests = group.requests
        new = group.rows(*vectors[1:], hidden)
        if requests.longest > 1:
            scores = self._score(index, [new], group)[0] if self.pool.layout.is_scored[index] else None
            self._run(index, requests, vectors, out, scores)
            return
        self._run(index, requests, vectors, out)
        # No token is judged in the step that writes it, so all layers are scored together, afterwards.
        self._unscored[index:] = [new]
        if index == len(self.layers) - 1:
            priorities = self._score(0, self._unscored, group)
            pages, _, count, seen, _ = _columns(requests)
            slots = self._ring_slots("priorities", slice(None), seen - self.policy.delay)
            self._write("priorities", pages, slots, priorities, count)
            self._unscored.clear()

    def _run(
        self, index: int, requests: Requests, vectors: list[Tensor], out: Tensor, scores: Tensor | None = None
    ) -> None:
        """Evict, attend and write. Without `scores`, the new tokens get a priority of 0."""
        layer = self.layers[index]
        query, keys, values = vectors
        delay = self.policy.delay
        if requests.longest == 1:
            paged_step(layer, requests, query, keys, values, out)
            return
        if scores is None:
            size = len(requests.table), len(layer.sizes), requests.longest
            scores = out.new_zeros(size, dtype=self.pool.layout.fields["priorities"].dtype)
            delay = 0
        ends = paged_chunk(layer, requests, query, keys, values, out, scores.to(out.device), delay)
        if self.policy.observer is not None:
            _, _, count, seen, _ = _columns(requests)
            positions = seen + torch.arange(requests.longest, device=out.device)
            self.policy.observer(self.first_layer + index, positions.where(ends < count, EMPTY), seen + ends)

    def _score(self, first: int, new: list[tuple[Tensor, ...]], group: Group) -> Tensor:
        """`[layers, R, H, longest]`, from each layer's keys, values and hidden states as `Group.rows` gives them."""
        pages, _, count, seen, _ = _columns(group.requests)
        longest = group.requests.longest
        positions = (seen + torch.arange(longest, device=seen.device).minimum(count - 1)).clamp(min=0).int()
        counts = None if group.regular or longest == 1 else count.flatten()
        positions = positions.expand(-1, self.pool.layout.kv_heads, -1)
        layers = []
        for layer, (keys, values, hidden) in enumerate(new, self.first_layer + first):
            keys = keys.transpose(1, 2)
            values = values.transpose(1, 2)
            layers.append(Tokens(layer, keys, values, positions, hidden, counts=counts))
        if delay := self.policy.delay:
            slots = self._ring_slots("keys", slice(first, first + len(new)), positions[..., :delay] - delay)
            rings = (self.pool.read(name, pages, slots) for name in ("keys", "values"))
            for tokens, *held in zip(layers, *rings, strict=True):
                older = zip(held, (tokens.keys, tokens.values), strict=True)
                keys, values = (torch.cat([ring, own[:, :, :-delay]], 2) for ring, own in older)
                tokens.lagged = keys, values
        rows = torch.arange(first, first + len(new), device=seen.device)[:, None]
        pages = pages.flatten()
        state = {name: self.pool.read(name, pages, rows) for name in self.pool.layout.state}
        state = {name: held.where(_by_request(seen, held) > 0, 0) for name, held in state.items()}
        priorities = self.policy.prioritize(layers, state)
        for name, tensor in state.items():
            self._write(name, pages, rows, tensor, count)
        # Rounded here, so that a token meets the same priorities within a chunk as it would in the page.
        limits = torch.finfo(dtype := self.pool.layout.fields["priorities"].dtype)
        return priorities if priorities.dtype == dtype else priorities.clamp(limits.min, limits.max).to(dtype)

    def _ring_slots(self, name: str, layers: slice, positions: Tensor) -> Tensor:
        """`[layers, R, H, n]`: where the tokens at `positions` `[R, H or 1, n]` are while they are in the window."""
        return self.pool.bounds[name][layers, None, :-1, None] + positions % self._windows[layers]

    def _write(self, name: str, pages: Tensor, rows: Tensor, data: Tensor, count: Tensor) -> None:
        """`data` is `[layers, R, ...]`. A request with no token keeps what it had."""
        kept = self.pool.read(name, pages, rows)
        self.pool.write(name, pages, rows, data.to(kept.device).where(_by_request(count, kept) > 0, kept))


def _columns(requests: Requests) -> tuple[Tensor, ...]:
    """The columns of their table, each `[R, 1, 1]`."""
    return requests.table[:, :, None, None].unbind(1)


def _by_request(column: Tensor, like: Tensor) -> Tensor:
    return column.view(-1, *[1] * (like.ndim - 2))
