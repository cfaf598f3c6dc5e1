"""Attention through a pool of pages, for a policy that frees one slot for each token."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Batch, Group
from kvpop.cache.pool import Pool
from kvpop.cache.replay import Replay
from kvpop.cache.scoring import NewTokens, Scoring
from kvpop.kernels import EMPTY, Attention, PagedLayer, Requests, paged_chunk, paged_step
from kvpop.policy import Eviction, Evictor, LayerRule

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
        self.pool = pool
        self.layers = [self._paged_layer(index) for index in range(len(self.rules))]
        # By a lender's index, its replays for each borrower that is still to come. The last one frees them.
        self._loans: dict[int, list[list[Replay]]] = {}
        self._scoring = Scoring(pool, self.policy, self.first_layer, self._policy_state)
        self.move(pool.pages)

    def move(self, pages: Tensor) -> None:
        """Work in other pages of the same spec. All else stays where it is, since CUDA graphs hold its addresses."""
        self.pool.pages = pages
        self.layers = [layer._replace(pages=pages) for layer in self.layers]
        # A promise to the compiler, which lets a CUDA graph write to the pages.
        torch._dynamo.mark_static_address(pages)

    def attend(
        self,
        layer: int,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        hidden: Tensor,
        batch: Batch,
        out: Tensor | None = None,
    ) -> Tensor:
        """Score a layer's new tokens, evict, attend and write them to their pages.

        `query` and the result are `[T, Hq, D]`, `keys` and `values` `[T, H, D]`, and `hidden` `[T, hidden_size]`.
        The result is the contiguous `out`, if given. Only the requests' tokens of it are written.
        """
        index = layer - self.first_layer
        out = query.new_zeros(query.shape) if out is None else out
        # Autocast may have been switched since the pages were made.
        dtype = self.layers[index].slots.dtype
        borrowers = self.rules[index].borrowers
        replays: list[Replay] | None = [] if borrowers and batch.requests.longest > 1 else None
        call = LayerCall(query.to(dtype), keys.to(dtype), values.to(dtype), hidden, _as_written(out), replays)
        self._advance(index, batch.to(query.device), call)
        if replays is not None:
            self._loans[index] = [replays] * borrowers
        return out if call.out is out else out.copy_(call.out)

    def attend_borrowed(self, lender: int, query: Tensor, batch: Batch, out: Tensor | None = None) -> Tensor:
        """Attend to the tokens that the layer `lender` saw at each query, and change no page.

        Call it once for each of the lender's borrowers, after its `attend` of the same `batch`. `query` and `out` are
        as there.
        """
        index = lender - self.first_layer
        layer = self.layers[index]
        cast_query = query.to(layer.pages.device, layer.slots.dtype)
        out = cast_query.new_zeros(query.shape) if out is None else out
        written = _as_written(out)
        requests = batch.to(out.device).requests
        if requests.longest > 1:
            for replay in self._loans[index].pop():
                replay.attend(cast_query, written)
            requests = requests.only_steps()
        if len(requests.table):
            # After a step, the page holds just what its query saw.
            unused = cast_query.new_empty(len(query), len(layer.slots.sizes), layer.slots.head_dim)
            paged_step(layer._replace(eviction="frozen"), requests, cast_query, unused, unused, written)
        return (out if written is out else out.copy_(written)).to(query)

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

    def _advance(self, index: int, batch: Batch, call: LayerCall) -> None:
        """Take a call's tokens through one layer."""
        layer = self.layers[index]
        new = NewTokens(call.keys, call.values, call.hidden)
        # Tokens that draw anew at every eviction have no priority that lasts.
        is_scored = self.rules[index].is_scored and layer.streams is None
        if batch.requests.longest > 1:
            priorities = self._scoring.of_chunk(index, layer, batch, new) if is_scored else None
            self._run(index, batch.requests, call, priorities)
        else:
            self._run(index, batch.requests, call)
            self._scoring.note_step(index, batch, new)

    def _run(self, index: int, requests: Requests, call: LayerCall, priorities: Tensor | None = None) -> None:
        """Evict, attend and write. Without `priorities` `[H, T]`, the new tokens get 0."""
        layer = self.layers[index]
        if requests.longest == 1:
            if call.replays is not None:
                call.replays.append(Replay.before(layer, requests, call.keys, call.values))
            paged_step(layer, requests, call.query, call.keys, call.values, call.out)
            return

        delay = self.policy.delay
        if priorities is None:
            size = (len(layer.slots.sizes), len(call.keys))
            priorities = call.out.new_zeros(size, dtype=layer.slots.fields["priorities"].dtype)
            delay = 0
        if call.replays is not None:
            chunks = requests.only_chunks()
            call.replays.append(Replay.before(layer, chunks, call.keys, call.values, priorities, delay))
        ends = paged_chunk(layer, requests, call.query, call.keys, call.values, call.out, priorities, delay)
        if self.observer is not None:
            self.observer(self.first_layer + index, *_evictions(requests.only_chunks(), ends))


def _as_written(out: Tensor) -> Tensor:
    """The CPU's kernels write fp32. A call may run them many times, and should convert only once."""
    return out if out.is_cuda else out.float()


def _evictions(requests: Requests, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Turn a chunk's `ends` `[H, T]` into what an `Observer` is told."""
    ends = Group.of(requests).rows(ends.T).transpose(1, 2)
    seen = requests.seen[:, None, None]
    count = requests.count[:, None, None]
    offsets = torch.arange(requests.longest, device=seen.device)
    return (seen + offsets).where((offsets < count) & (ends < count), EMPTY), seen + ends
