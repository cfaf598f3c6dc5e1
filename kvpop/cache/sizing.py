"""From the bytes that a request may take to its slots."""

from bisect import bisect
from dataclasses import replace
from typing import NamedTuple

import torch

from kvpop.cache.history import Rows
from kvpop.cache.layout import CACHE_LINE, Layout, Store
from kvpop.errors import KvpopError
from kvpop.policy import Budget, ModelShape, Policy

_COUNTERS = 8 * len(Rows._fields)
# The budget where every layer has a sliding window, and they all fit.
_NEVER_FULL = 2**30


def sequence_bytes(
    policy: Policy, budget: Budget, shape: ModelShape, dtype: torch.dtype, devices: int = 1
) -> int:
    """What one sequence takes in a cache, under a `policy` that is bound. On several `devices`, the most it may."""
    rules, store = budget.rules(shape, budget.protected(0)), Store.of(budget, shape, dtype)
    layout = Layout(rules, [], shape.kv_heads, store, policy.new_state(1))
    # Each device's part of a page pads its own fields.
    padding = (devices - 1) * len(layout.fields) * CACHE_LINE
    return layout.nbytes + padding + _COUNTERS + shape.linear_bytes(dtype.itemsize)


class Room(NamedTuple):
    """`memory` bytes for one sequence, in a model whose layers lie on `devices` devices."""

    memory: int
    shape: ModelShape
    dtype: torch.dtype
    devices: int = 1

    def slots(self, policy: Policy, settings: Budget) -> int:
        """The largest budget that fits, with the other `settings`. No allocation takes more than even heads do."""
        if not policy.eviction.bounded:
            raise KvpopError("dms has no fixed size, so memory cannot bound it. Give it a budget.")
        settings = replace(settings, allocation=None)
        count = 0 if settings.protect_prompt is True else settings.protect_prompt
        least = max(settings.sinks + 1, count) + settings.window
        policy.bind(self.shape, replace(settings, slots=least), 0, torch.device("cpu"))

        def nbytes(slots: int) -> int:
            return sequence_bytes(
                policy, replace(settings, slots=slots), self.shape, self.dtype, self.devices
            )

        fitting = bisect(range(least, max(least, _NEVER_FULL) + 1), self.memory, key=nbytes)
        if not fitting:
            raise KvpopError(
                f"{self.memory:,} bytes do not hold the smallest cache of these settings, whose {least} slots take "
                f"{nbytes(least):,}. Raise memory, or lower window."
            )
        return least + fitting - 1
