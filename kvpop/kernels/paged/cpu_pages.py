"""Compiled code's view of a call: one head of one request, in place in its page."""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.paged.cpu_admit import Rule


class Call(NamedTuple):
    """A `PagedLayer`, its `Requests` and their tokens as arrays. `scale` and `softcap` (0 for none) are in base 2."""

    memory: np.ndarray
    stride: int
    keys_at: int
    values_at: int
    priorities_at: int
    positions_at: int
    bounds: np.ndarray
    requests: np.ndarray
    query: np.ndarray  # [T, Hq, D]
    keys: np.ndarray  # [T, H, D]
    values: np.ndarray
    out: np.ndarray  # fp32 [T, Hq, D]
    window: int
    horizon: int
    streams: np.ndarray
    gated: bool
    scale: float
    softcap: float
    sink_logits: np.ndarray


class Head(NamedTuple):
    """A request's row of the table, and views of one of its heads' slots."""

    number: int
    first: int
    tokens: int
    seen: int
    protected: int
    keys: np.ndarray  # [slots, D]
    values: np.ndarray
    priorities: np.ndarray  # [slots]
    positions: np.ndarray


@compiled
def head_of(call: Call, request: int, number: int) -> Head:
    page, first, tokens, seen, protected = call.requests[request].astype(np.int64)
    memory, dim = call.memory[page * call.stride :], call.keys.shape[2]
    start, stop = np.int64(call.bounds[number]), np.int64(call.bounds[number + 1])
    size = dim * call.keys.itemsize
    return Head(
        np.int64(number),  # type: ignore[arg-type]
        first,
        tokens,
        seen,
        protected,
        memory[call.keys_at :][start * size : stop * size].view(call.keys.dtype).reshape(-1, dim),
        memory[call.values_at :][start * size : stop * size].view(call.keys.dtype).reshape(-1, dim),
        memory[call.priorities_at :][start * 8 : stop * 8].view(np.float64),
        memory[call.positions_at :][start * 4 : stop * 4].view(np.int32),
    )


@inlined
def rule_of(call: Call, head: Head) -> Rule:
    stream = call.streams[head.number] if len(call.streams) else -1
    return Rule(call.window, call.horizon, head.seen, head.protected, call.gated, stream)


@compiled
def write_vectors(call: Call, head: Head) -> None:
    """Bring keys and values in line with the positions, which `admit_tokens` has changed."""
    # The ring comes last, since the other slots may copy from it.
    for slot in range(min(len(head.positions), head.seen + head.tokens) - 1, -1, -1):
        position = head.positions[slot]
        if position >= head.seen:
            token = head.first + position - head.seen
            _copy(head.keys[slot], call.keys[token, head.number])
            _copy(head.values[slot], call.values[token, head.number])
        elif slot >= call.window and position >= max(0, head.seen - call.window):
            _copy(head.keys[slot], head.keys[position % call.window])
            _copy(head.values[slot], head.values[position % call.window])


@compiled
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """A slice assignment takes seconds to compile."""
    for index in range(len(target)):
        target[index] = source[index]
