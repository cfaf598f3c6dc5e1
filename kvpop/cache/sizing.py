"""From the bytes that a request may take to its slots."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from kvpop.cache.build import page_spec
from kvpop.cache.history import Rows
from kvpop.errors import KvpopError
from kvpop.kernels import CACHE_LINE
from kvpop.policy import Budget, Evictor, ModelShape

_COUNTERS = 8 * len(Rows._fields)
# The budget where every layer has a sliding window, and they all fit.
_NEVER_FULL = 2**30


def sequence_bytes(
    policy: Evictor, budget: Budget, shape: ModelShape, dtype: torch.dtype, devices: int = 1
) -> int:
    """Return the bytes of one sequence under a bound `policy`. On several `devices`, that is the most it may take."""
    rules = budget.rules(shape, budget.protected(0))
    spec = page_spec(policy, budget, rules, shape, dtype)
    # Each device's part of a page pads its own fields.
    padding = (devices - 1) * (len(spec.slot_fields) + len(spec.state)) * CACHE_LINE
    return spec.nbytes + padding + _COUNTERS + shape.linear_bytes(dtype.itemsize)


def most_slots(
    policy: Evictor,
    choices: Sequence[Budget],
    memory: int,
    shape: ModelShape,
    dtype: torch.dtype,
    devices: int = 1,
) -> Budget:
    """Return the one of `choices` that has most slots in `memory` bytes, with those slots. A tie goes to the first."""
    first = choices[0]
    protected = 0 if first.protects_each_its_own else int(first.protect_prompt)
    least = max(first.sinks + 1, protected) + first.window
    policy.bind(shape, replace(first, slots=least, allocation=None), 0, torch.device("cpu"))

    def nbytes(choice: Budget, slots: int) -> int:
        # No allocation takes more than even heads do.
        return sequence_bytes(policy, replace(choice, slots=slots, allocation=None), shape, dtype, devices)

    sizes = range(least, max(least, _NEVER_FULL) + 1)
    fitting = [bisect(sizes, memory, key=partial(nbytes, choice)) for choice in choices]
    if not max(fitting):
        smallest = min(nbytes(choice, least) for choice in choices)
        largest_part = f"protect_prompt ({protected})" if protected > first.sinks + 1 else "window"
        raise KvpopError(
            f"{memory:,} bytes do not hold the smallest cache of these settings, whose {least} slots take "
            f"{smallest:,}. Raise memory, or lower {largest_part}."
        )
    best = choices[fitting.index(max(fitting))]
    return replace(best, slots=sizes[max(fitting) - 1])
