"""Everything that a cache knows about a batch of sequences."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvpop.cache.slots import ABSENT, Slots
from kvpop.kernels import random_draws
from kvpop.policy import Budget, ModelShape, Policy, PolicyState

UNKNOWN_HISTORY = -1


class Rows(NamedTuple):
    """Int64 counters, each `[batch]`."""

    lengths: Tensor
    """Real tokens seen."""
    columns: Tensor
    """Tokens seen, padding included; the same in every row."""
    protected: Tensor
    """Leading tokens that are never evicted."""
    checksums: Tensor
    """Of the token ids seen, so that a later turn can be held to the same history."""


def checksum(input_ids: Tensor, first_column: Tensor | int = 0) -> Tensor:
    """`[b]` from `[b, T]`. The checksums of consecutive pieces add up to that of the whole."""
    columns = torch.arange(input_ids.shape[1], device=input_ids.device) + first_column
    return random_draws(columns.new_ones(()), columns, input_ids.long()).sum(1)


class CacheState:
    """Tensors are allocated by the first call and then only written in place."""

    def __init__(self, shape: ModelShape, policy: Policy, budget: Budget) -> None:
        self.shape, self.policy, self.budget = shape, policy, budget
        # Told the lifetimes `[b, heads, N]` of each part of each layer in a chunk.
        self.observer: Callable[[int, Tensor], None] | None = None
        self.reset()

    def reset(self) -> None:
        self.layers: list[Slots] = []
        self.memory: PolicyState = {}
        self.rows = Rows(*(torch.zeros(0, dtype=torch.int64) for _ in Rows._fields))
        self.in_call = False
        self.make_room(0)

    def make_room(self, protected: int) -> None:
        """Share out the slots so that every head fits `protected` leading tokens. Call it while the cache is empty."""
        self.room, self.rules = protected, self.budget.rules(self.shape, protected)
        self.parts = [rule.parts() for rule in self.rules]
        # For each layer with packed heads, where they begin and the last ends: `[H + 1]`.
        self.bounds: list[Tensor | None] = []

    @property
    def batch(self) -> int:
        return self.rows.lengths.shape[0]

    @property
    def columns(self) -> int:
        return int(self.rows.columns[0]) if self.batch else 0

    def start(self, batch: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.rows = Rows(*(torch.zeros(batch, dtype=torch.int64, device=device) for _ in Rows._fields))
            self.rows.protected.fill_(self.budget.protected(0))
            self.memory = self.policy.new_state(batch)

    def allocate(self, layer: int, like: Tensor) -> None:
        """A layer's storage takes its dtype and device from the first keys it sees."""
        if layer == len(self.layers):
            with torch.inference_mode(False):
                self.add_layer(Slots.under(self.rules[layer], self.batch, like))

    def add_layer(self, slots: Slots) -> None:
        packed = self.rules[len(self.layers)].head_slots is not None
        sizes = (slots.positions[0] != ABSENT).sum(-1)
        self.bounds.append(functional.pad(sizes.cumsum(0), (1, 0)) if packed else None)
        self.layers.append(slots)

    def grow(self, layer: int, slots: int) -> None:
        old = self.layers[layer]
        with torch.inference_mode(False):
            spare = Slots.empty(self.batch, slots - old.positions.shape[-1], old.keys)
            self.layers[layer] = Slots(*(torch.cat(pair, dim=2) for pair in zip(old, spare, strict=True)))

    def peak_slots(self) -> Tensor:
        """The most tokens that any head of each sequence has held, `[batch]`."""
        gated = self.policy.eviction == "gated" and self.batch > 0
        bound = max((rule.capacity for rule in self.rules if not (gated and rule.ranks)), default=0)
        peak = self.rows.lengths.clamp(max=bound)
        return torch.maximum(peak, self.memory["peak"].amax(0).to(peak)) if gated else peak

    def tensors(self) -> dict[str, Tensor]:
        named = {f"rows.{name}": tensor for name, tensor in self.rows._asdict().items()}
        named |= {f"memory.{name}": tensor for name, tensor in self.memory.items()}
        for layer, slots in enumerate(self.layers):
            named |= {f"layers.{layer}.{name}": tensor for name, tensor in slots._asdict().items()}
        return named

    def pin(self) -> None:
        """Promise the compiler that the tensors stay where they are, which lets a CUDA graph write to them."""
        for tensor in (*self.tensors().values(), *(bounds for bounds in self.bounds if bounds is not None)):
            torch._dynamo.mark_static_address(tensor)

    def select_rows(self, index: Tensor) -> None:
        """Keep, repeat or reorder sequences. The storage stays in place if their number does not change."""

        def select(tensor: Tensor, axis: int) -> Tensor:
            chosen = tensor.index_select(axis, index.to(tensor.device))
            return tensor.copy_(chosen) if chosen.shape == tensor.shape else chosen

        resized = len(index) != self.batch
        self._map(select)
        if resized:
            self.pin()

    def clone(self) -> "CacheState":
        twin = copy.copy(self)
        twin._map(lambda tensor, _: tensor.clone())
        twin.pin()
        return twin

    def _map(self, change: Callable[[Tensor, int], Tensor]) -> None:
        with torch.inference_mode(False):
            self.rows = Rows(*(change(tensor, 0) for tensor in self.rows))
            self.layers = [Slots(*(change(tensor, 0) for tensor in slots)) for slots in self.layers]
            self.memory = {name: change(tensor, 1) for name, tensor in self.memory.items()}
