"""Compiled code's view of a call: one head of one request, in place in its page."""

from typing import Any, NamedTuple

import numpy as np

from kvpop.kernels.cpu_compile import compiled, inlined
from kvpop.kernels.paged.cpu_admit import Rule
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer, quantize
from kvpop.kernels.paged.requests import COUNT, PAGE, PROTECTED, SEEN, START
from kvpop.kernels.paged.spec import ALL_SLOTS, FIRST_ROW, FULL_PRECISION_SLOTS, QUANTIZED_SLOTS, ROW_COUNT


class PagedCall(NamedTuple):
    """A `PagedLayer`, its `Requests` and their tokens as arrays. `scale` and `softcap` (0 for none) are in base 2."""

    pages: np.ndarray  # Flat bytes.
    stride: int
    keys_at: int
    values_at: int
    priorities_at: int
    positions_at: int
    like_priorities: np.ndarray  # Empty, as the next; it carries the field's dtype.
    like_positions: np.ndarray
    segments: np.ndarray  # `LayerSlots.segments`
    requests: np.ndarray  # `Requests.table`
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


class PagedHead(NamedTuple):
    """A request's row of the table, and views of one of its heads' slots."""

    number: int
    start: int
    tokens: int
    seen: int
    protected: int
    keys: np.ndarray  # [full-precision slots, D]
    values: np.ndarray
    priorities: np.ndarray  # [slots]
    positions: np.ndarray
    page: np.ndarray
    quantized_segment: np.ndarray


@compiled
def head_of(call: PagedCall, request: int, number: int) -> PagedHead:
    """Find the KV head `number` in the page of a `request`."""
    row = call.requests[request]
    page = call.pages[np.int64(row[PAGE]) * call.stride :]
    dim = call.keys.shape[2]
    all_slots = call.segments[number, ALL_SLOTS]
    full_precision = call.segments[number, FULL_PRECISION_SLOTS]
    return PagedHead(
        number=_whole(number),
        start=_whole(row[START]),
        tokens=_whole(row[COUNT]),
        seen=_whole(row[SEEN]),
        protected=_whole(row[PROTECTED]),
        keys=_rows(page, call.keys_at, full_precision, call.keys, dim).reshape(-1, dim),
        values=_rows(page, call.values_at, full_precision, call.values, dim).reshape(-1, dim),
        priorities=_rows(page, call.priorities_at, all_slots, call.like_priorities, 1),
        positions=_rows(page, call.positions_at, all_slots, call.like_positions, 1),
        page=page,
        quantized_segment=call.segments[number, QUANTIZED_SLOTS],
    )


@inlined
def _whole(number: int) -> Any:
    """Widen it, so that all callers share one compiled form."""
    return np.int64(number)


@inlined
def quantized_slots(quantizer: CpuQuantizer, head: PagedHead) -> tuple[np.ndarray, np.ndarray]:
    """Return the head's codes `[quantized slots, D]`, and the bits of its scales `[quantized slots, 2]`."""
    dim = head.keys.shape[1]
    codes = _rows(head.page, quantizer.codes_at, head.quantized_segment, quantizer.like_codes, dim)
    scales = _rows(head.page, quantizer.scales_at, head.quantized_segment, quantizer.like_scales, 2)
    return codes.reshape(-1, dim), scales.reshape(-1, 2)


@inlined
def _rows(page: np.ndarray, offset: int, segment: np.ndarray, like: np.ndarray, width: int) -> np.ndarray:
    """Return a `segment` of the field at `offset`, flat. A row is `width` numbers of the dtype of `like`."""
    row_bytes = width * like.itemsize
    begin = offset + np.int64(segment[FIRST_ROW]) * row_bytes
    return page[begin : begin + np.int64(segment[ROW_COUNT]) * row_bytes].view(like.dtype)


@inlined
def full_precision_pair(call: PagedCall, head: PagedHead, position: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the key and value of a token that is new, or was in the ring before this call."""
    if position < head.seen:
        return head.keys[position % call.window], head.values[position % call.window]
    token = head.start + position - head.seen
    return call.keys[token, head.number], call.values[token, head.number]


@inlined
def rule_of(call: PagedCall, head: PagedHead) -> Rule:
    stream = call.streams[head.number] if len(call.streams) else -1
    return Rule(
        window=call.window,
        sliding_window=call.sliding_window,
        seen=head.seen,
        protected=head.protected,
        gated=call.gated,
        stream=stream,
    )


@compiled
def write_slot(call: PagedCall, quantizer: CpuQuantizer | None, head: PagedHead, slot: int) -> None:
    """Store the key and the value of the token that has just got this `slot`."""
    position = _whole(head.positions[slot])
    key, value = full_precision_pair(call, head, position)
    row = slot - len(head.keys)
    if row < 0:
        copy_numbers(head.keys[slot], key)
        copy_numbers(head.values[slot], value)
    elif quantizer is not None:
        codes, scales = quantized_slots(quantizer, head)
        quantize(quantizer, head.number, position, key, value, codes[row], scales[row])


@compiled
def copy_numbers(target: np.ndarray, source: np.ndarray) -> None:
    """Copy number by number, since a slice assignment takes seconds to compile."""
    for index in range(len(target)):
        target[index] = source[index]
