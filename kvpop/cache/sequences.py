"""A batch of sequences that own their pages, as `generate` needs: row `i` has page `i`, and counters on the device."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpop.cache.batch import Batch
from kvpop.cache.build import build_engine, page_spec
from kvpop.cache.engine import Engine, Observer
from kvpop.cache.growing import GrowingEngine
from kvpop.cache.history import Rows
from kvpop.cache.pool import Pool
from kvpop.kernels import Attention, Requests
from kvpop.policy import Budget, Evictor, ModelIdentity, ModelShape
from kvpop.tensor_files import in_temporary_file


class BoundPlan(NamedTuple):
    """What is known before any token arrives. The lists have an entry for each layer."""

    shape: ModelShape
    policy: Evictor
    budget: Budget
    attention: list[Attention]
    devices: list[torch.device]
    model: ModelIdentity
    origin: dict[str, str]
    """The model and the policy that fill the cache, in words. A saved one is tied to them, and to the `budget`."""
    description: dict[str, Any]
    """The policy's `LoadedPolicy.description`."""
    seed: int = 0
    observer: Observer | None = None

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
        self.is_on_disk = False
        self.engines: list[Engine] = []
        self.rules = plan.budget.rules(plan.shape, room)
        # A gated policy's layers grow each at its own pace, so each has an engine.
        owner = plan.devices if plan.policy.eviction.bounded else range(len(self.rules))
        for _, run in groupby(self.rules, lambda rule: owner[rule.layer]):
            rules = list(run)
            spec = page_spec(plan.policy, plan.budget, rules, plan.shape, dtype)
            pool = Pool.blank(spec, len(rows.lengths), plan.devices[rules[0].layer])
            self.engines.append(build_engine(pool, plan.policy, rules, plan.attention, plan.observer))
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
            engine.observer = plan.observer
            engine.pool.clear()

    def __len__(self) -> int:
        return len(self.rows.lengths)

    @property
    def nbytes(self) -> int:
        """What they take in memory."""
        return 0 if self.is_on_disk else sum(tensor.nbytes for tensor in self._tensors)

    @property
    def _tensors(self) -> list[Tensor]:
        return [*self.rows, *self.linear.values(), *(engine.pool.pages for engine in self.engines)]

    def engine(self, layer: int) -> Engine:
        return self.engines[self._owners[layer]]

    def heads(self, name: str, layer: int) -> list[Tensor]:
        """Return a slot field for each of a layer's heads, as views `[batch, rows, ...]`."""
        engine = self.engine(layer)
        return engine.pool.heads(name, layer - engine.first_layer)

    def state(self, name: str, layer: int) -> Tensor:
        """Return a layer's part of the policy's or the engine's state, as a view `[batch, ...]`."""
        engine = self.engine(layer)
        return engine.pool.view(name)[:, layer - engine.first_layer]

    def batch(self, width: int, counts: Tensor | None) -> Batch:
        """Describe a call in which each row has a range of `width` tokens, and takes the first `counts`, or all."""
        page = torch.arange(len(self), device=self.rows.lengths.device)
        requests = Requests.of(
            page=page,
            start=page * width,
            count=torch.full_like(page, width) if counts is None else counts,
            seen=self.rows.lengths,
            protected=self.rows.protected,
            longest=width,
        )
        return Batch(requests, regular=counts is None or width == 1)

    @torch.inference_mode(False)
    def select(self, index: Tensor | None = None) -> "Sequences":
        """Return a copy of the rows `index`, or of all."""
        index = torch.arange(len(self)) if index is None else index
        twin = self._copied(lambda tensor, device: tensor.index_select(0, index.to(tensor.device)).to(device))
        twin.rows = self.rows.select(index, self.plan.devices[0])
        twin.is_on_disk = False
        return twin

    @torch.inference_mode(False)
    def on_disk(self) -> "Sequences":
        """Return a copy that lies in temporary files, and takes no memory. Only `select` can use it."""
        twin = self._copied(lambda tensor, _: in_temporary_file(tensor))
        twin.rows = self.rows.select(torch.arange(len(self)), self.plan.devices[0])
        twin.is_on_disk = True
        return twin

    def _copied(self, copy_of: Callable[[Tensor, torch.device], Tensor]) -> "Sequences":
        """`copy_of` gets each tensor of tokens or state, and the device on which it is computed with."""
        twin = copy.copy(self)
        twin.linear = {name: copy_of(state, self.plan.devices[0]) for name, state in self.linear.items()}
        twin.engines = list(map(copy.copy, self.engines))
        for engine in twin.engines:
            pages = copy_of(engine.pool.pages, self.plan.devices[engine.first_layer])
            engine.use(Pool(engine.pool.spec, pages))
        return twin

    def reorder(self, index: Tensor) -> None:
        """Make row `i` what row `index[i]` was. It works in place, so that a CUDA graph of the step stays valid."""
        for tensor in self._tensors:
            tensor.copy_(tensor.index_select(0, index.to(tensor.device)))

    def peak_slots(self) -> Tensor:
        """Return the most tokens that any head of each sequence has held, `[batch]`."""
        lengths = self.rows.lengths
        peak = torch.zeros_like(lengths)
        for engine in self.engines:
            if isinstance(engine, GrowingEngine) and engine.rules[0].is_scored:
                peak = peak.maximum(engine.peak.to(peak))
            else:
                peak = peak.maximum(lengths.clamp(max=max(rule.capacity for rule in engine.rules)))
        return peak
