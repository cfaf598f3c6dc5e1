"""Compiled code's view of a call: one head of one request, in place in its page."""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.paged.cpu_admit import Rule
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer, quantize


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
    sliding_window: int
    streams: np.ndarray
    gated: bool
    scale: float
    softcap: float
    sink_logits: np.ndarray
    frequencies: np.ndarray
    period: int
    plain: int  # A head's plain slots, or 0 if all are.
    priority: np.ndarray  # Empty; it carries the priorities' dtype.


class Head(NamedTuple):
    """A request's row of the table, and views of one of its heads' slots."""

    number: int
    first: int
    tokens: int
    seen: int
    protected: int
    keys: np.ndarray  # [plain slots, D]
    values: np.ndarray
    priorities: np.ndarray  # [slots]
    positions: np.ndarray
    page: np.ndarray
    first_quantized: int  # In the layer.


@compiled
def head_of(call: Call, request: int, number: int) -> Head:
    page, first, tokens, seen, protected = call.requests[request].astype(np.int64)
    memory = call.memory[page * call.stride :]
    dim = call.keys.shape[2]
    start = np.int64(call.bounds[number])
    stop = np.int64(call.bounds[number + 1])
    size = dim * call.keys.itemsize
    priority_size = call.priority.itemsize
    low, high = (number * call.plain, (number + 1) * call.plain) if call.plain else (start, stop)
    return Head(
        np.int64(number),  # type: ignore[arg-type]
        first,
        tokens,
        seen,
        protected,
        memory[call.keys_at :][low * size : high * size].view(call.keys.dtype).reshape(-1, dim),
        memory[call.values_at :][low * size : high * size].view(call.keys.dtype).reshape(-1, dim),
        memory[call.priorities_at :][start * priority_size : stop * priority_size].view(call.priority.dtype),
        memory[call.positions_at :][start * 4 : stop * 4].view(np.int32),
        memory,
        int(start - low),
    )


@compiled
def quantized_slots(quantizer: CpuQuantizer, head: Head) -> tuple[np.ndarray, np.ndarray]:
    """The head's codes `[quantized slots, D]`, and the bits of its scales `[quantized slots, 2]`."""
    plain, dim = head.keys.shape
    start = head.first_quantized
    stop = start + len(head.positions) - plain
    size = dim * quantizer.code.itemsize
    return (
        head.page[quantizer.codes_at :][start * size : stop * size]
        .view(quantizer.code.dtype)
        .reshape(-1, dim),
        head.page[quantizer.scales_at :][start * 4 : stop * 4].view(np.uint16).reshape(-1, 2),
    )


@inlined
def plain_pair(call: Call, head: Head, position: int) -> tuple[np.ndarray, np.ndarray]:
    """The key and value of a token that is new, or was in the ring before this call."""
    if position < head.seen:
        return head.keys[position % call.window], head.values[position % call.window]
    token = head.first + position - head.seen
    return call.keys[token, head.number], call.values[token, head.number]


@inlined
def rule_of(call: Call, head: Head) -> Rule:
    stream = call.streams[head.number] if len(call.streams) else -1
    return Rule(call.window, call.sliding_window, head.seen, head.protected, call.gated, stream)


@compiled
def write_vectors(call: Call, quantizer: CpuQuantizer | None, head: Head) -> None:
    """Bring keys and values in line with the positions, which `admit_tokens` has changed."""
    plain = len(head.keys)
    left_the_ring = max(0, head.seen - call.window)
    # The ring comes last, since the other slots may copy from it.
    for slot in range(min(len(head.positions), head.seen + head.tokens) - 1, -1, -1):
        position = head.positions[slot]
        if position >= (left_the_ring if slot >= call.window else head.seen):
            key, value = plain_pair(call, head, position)
            if slot < plain:
                _copy(head.keys[slot], key)
                _copy(head.values[slot], value)
            elif quantizer is not None:
                codes, scales = quantized_slots(quantizer, head)
                quantize(
                    quantizer,
                    head.number,
                    np.int64(position),
                    key,
                    value,
                    codes[slot - plain],
                    scales[slot - plain],
                )


@compiled
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    """A slice assignment takes seconds to compile."""
    for index in range(len(target)):
        target[index] = source[index]
