"""A batch of sequences that own their pages, as `generate` needs: row `i` has page `i`, and counters on the device."""

import copy
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Batch, Group
from kvpop.cache.engine import Engine
from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import Rows
from kvpop.cache.layout import Layout, Store
from kvpop.cache.pool import Pool
from kvpop.cache.rounds import RoundsEngine
from kvpop.kernels import Attention, Requests
from kvpop.policy import Budget, Eviction, ModelIdentity, ModelShape, Policy

ENGINES = {Eviction.RANKED: Engine, Eviction.ROUNDS: RoundsEngine, Eviction.GATED: GrowingEngine}


class BoundPlan(NamedTuple):
    """What is known before any token arrives. The lists have an entry for each layer."""

    shape: ModelShape
    policy: Policy
    budget: Budget
    attention: list[Attention]
    devices: list[torch.device]
    model: ModelIdentity
    origin: dict[str, str]
    """The model and the policy that fill the cache, in words. A saved one is tied to them, and to the `budget`."""
    description: dict[str, Any]
    """The policy's `LoadedPolicy.description`."""
    seed: int = 0

    @property
    def smoothed(self) -> bool:
        return any(layer.smoothing for layer in self.attention)


class Sequences:
    """One engine serves all the layers on a device. Every head has `room` for so many protected tokens."""

    @torch.inference_mode(False)
    def __init__(self, plan: BoundPlan, rows: Rows, room: int, dtype: torch.dtype) -> None:
        self.plan = plan
        self.room = room
        self.dtype = dtype
        self.engines = []
        self.rules = plan.budget.rules(plan.shape, room)
        policy = plan.policy
        store = Store.of(plan.budget, plan.shape, dtype)
        state = policy.new_state(1)
        owner = plan.devices if policy.eviction.bounded else range(len(self.rules))
        for rules in (list(run) for _, run in groupby(self.rules, lambda rule: owner[rule.layer])):
            attention = [plan.attention[rule.layer] for rule in rules]
            layout = Layout(rules, attention, plan.shape.kv_heads, store, state)
            pool = Pool.blank(layout, len(rows.lengths), plan.devices[rules[0].layer])
            self.engines.append(ENGINES[policy.eviction](pool, policy))
        self._owners = [number for number, engine in enumerate(self.engines) for _ in engine.layers]
        self.rows = rows.select(torch.arange(len(rows.lengths)), plan.devices[0])
        self.linear: dict[str, Tensor] = {}
        """A hybrid's `LinearState`, each part `[batch, layers, ...]`."""
        if linear := plan.shape.linear:
            zeros = partial(torch.zeros, len(self), linear.layers, device=plan.devices[0])
            self.linear = {
                "recent": zeros(*linear.recent, dtype=dtype),
                "memory": zeros(*linear.memory, dtype=torch.float32),
            }

    def can_restart(self, plan: BoundPlan, rows: Rows, room: int, dtype: torch.dtype) -> bool:
        """Say whether new sequences of these arguments would have the very pages that these have."""
        same_plan = plan.policy is self.plan.policy and plan.attention is self.plan.attention
        same_sizes = len(rows.lengths) == len(self) and plan.budget.rules(plan.shape, room) == self.rules
        return same_plan and same_sizes and dtype == self.dtype and plan.policy.eviction.steady

    def restart(self, plan: BoundPlan, rows: Rows, room: int) -> None:
        """Become blank sequences, in place. See `can_restart`."""
        self.plan = plan
        self.room = room
        for own, new in zip(self.rows, rows, strict=True):
            own.copy_(new)
        for state in self.linear.values():
            state.zero_()
        for engine in self.engines:
            engine.pool.clear()

    def __len__(self) -> int:
        return len(self.rows.lengths)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)

    @property
    def _tensors(self) -> list[Tensor]:
        return [*self.rows, *self.linear.values(), *(engine.pool.memory for engine in self.engines)]

    def engine(self, layer: int) -> Engine:
        return self.engines[self._owners[layer]]

    def heads(self, name: str, layer: int) -> list[Tensor]:
        return self.engine(layer).pool.heads(name, layer - self.engine(layer).first_layer)

    def state(self, name: str, layer: int) -> Tensor:
        return self.engine(layer).pool.view(name)[:, layer - self.engine(layer).first_layer]

    def batch(self, width: int, counts: Tensor | None) -> Batch:
        """Each row has a range of `width` tokens, and takes the first `counts` of them, or all."""
        pages = torch.arange(len(self), device=self.rows.lengths.device)
        tokens = torch.full_like(pages, width) if counts is None else counts
        table = torch.stack([pages, pages * width, tokens, self.rows.lengths, self.rows.protected], 1).int()
        return Batch([Group(Requests(table, width), regular=counts is None or width == 1)])

    @torch.inference_mode(False)
    def select(self, index: Tensor | None = None) -> "Sequences":
        """A copy of the rows `index`, or of all."""
        index = torch.arange(len(self)) if index is None else index
        twin = copy.copy(self)
        twin.rows = self.rows.select(index, self.plan.devices[0])
        twin.linear = {name: state[index.to(state.device)] for name, state in self.linear.items()}
        twin.engines = list(map(copy.copy, self.engines))
        for engine in twin.engines:
            memory = engine.pool.memory
            engine.use(Pool(engine.pool.layout, memory.index_select(0, index.to(memory.device))))
        return twin

    def reorder(self, index: Tensor) -> None:
        """In place, so that a CUDA graph of the step stays valid."""
        for tensor in self._tensors:
            tensor.copy_(tensor.index_select(0, index.to(tensor.device)))

    def peak_slots(self) -> Tensor:
        """The most tokens that any head of each sequence has held, `[batch]`."""
        grown = [
            rule.layer for rule in self.rules if rule.is_scored and not self.plan.policy.eviction.bounded
        ]
        largest = max((rule.capacity for rule in self.rules if rule.layer not in grown), default=0)
        fixed = self.rows.lengths.clamp(max=largest)
        return torch.stack([fixed, *(self.state("peak", layer).to(fixed) for layer in grown)]).amax(0)
