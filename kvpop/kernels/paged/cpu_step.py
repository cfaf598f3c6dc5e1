"""A decoding step as one compiled kernel, which evicts, writes, and then reads each key and value once.

A task is one KV head of one request. The lanes run along a vector's dimensions.
"""

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_rows import add_rows, dot_rows, new_vectors
from kvpop.kernels.cpu_threads import borrowed, next_task
from kvpop.kernels.cpu_tiles import ROWS, capped, exp2, new_tiles, peak_of, pieces_of, scale_rows
from kvpop.kernels.cpu_vectors import (
    LANES,
    add,
    load,
    load_piece,
    multiply,
    store,
    subtract,
    sum_lanes,
    widen,
)
from kvpop.kernels.paged.cpu_admit import EVICTED, admit_token
from kvpop.kernels.paged.cpu_hadamard import transform_vectors
from kvpop.kernels.paged.cpu_pages import (
    PagedCall,
    PagedHead,
    copy_numbers,
    head_of,
    quantized_slots,
    rule_of,
    write_slot,
)
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer, masks
from kvpop.kernels.paged.cpu_rope import is_odd, rotate, stops_at
from kvpop.kernels.paged.cpu_smoothing import divide_by_factors, write_centre
from kvpop.kernels.paged.rope import KINDS


@compiled
def step(
    counter: np.ndarray,
    call: PagedCall,
    quantizer: CpuQuantizer | None,
    priorities: np.ndarray,
    delay: int,
    writes: bool,
) -> None:
    _serve(counter, borrowed(call), borrowed(quantizer), borrowed(priorities), delay, writes)


@compiled
def _serve(
    counter: np.ndarray,
    call: PagedCall,
    quantizer: CpuQuantizer | None,
    priorities: np.ndarray,
    delay: int,
    writes: bool,
) -> None:
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head = head_of(call, request, number)
        if head.tokens and writes:
            arriving = priorities[number, head.start]
            slot = admit_token(rule_of(call, head), head.priorities, head.positions, arriving, delay)
            if slot != EVICTED:
                write_slot(call, quantizer, head, slot)
            write_slot(call, quantizer, head, head.seen % call.window)
        if head.tokens:
            _attend(call, quantizer, head)


@compiled
def _attend(call: PagedCall, quantizer: CpuQuantizer | None, head: PagedHead) -> None:
    """Attend with a head's queries. The weights' columns are the full-precision slots and then the quantized ones."""
    group = call.query.shape[1] // call.keys.shape[1]
    dim = call.query.shape[2]
    filled = head.positions[: head.seen + 1]
    full_precision, full_precision_kinds = _visible(call, head.seen, filled[: len(head.keys)])
    quantized, quantized_kinds = _visible(call, head.seen, filled[len(head.keys) :])
    weights = new_vectors(group, len(full_precision) + len(quantized))
    for kind in range(len(full_precision_kinds) - 1):
        queries = new_vectors(group, dim)
        for member in range(group):
            stored = call.query[head.start, head.number * group + member]
            for index in range(dim):
                queries[member, index] = widen(stored[index]) * np.float32(call.scale)
        rotate(queries, call.frequencies, call.period, head.seen, kind)
        start = full_precision_kinds[kind]
        stop = full_precision_kinds[kind + 1]
        dot_rows(weights, start, queries, head.keys, full_precision[start:stop], None)
        if quantizer is not None:
            start = quantized_kinds[kind]
            stop = quantized_kinds[kind + 1]
            _quantized_logits(
                quantizer, head, weights, len(full_precision) + start, queries, quantized[start:stop]
            )
    for member in range(group):
        sink = call.sink_logits[head.number * group + member] / LN_2 if len(call.sink_logits) else -np.inf
        _softmax(weights[member], len(full_precision) + len(quantized), call.softcap, sink)
    sums = (
        new_vectors(group, dim)
        if quantizer is None
        else _quantized_sums(quantizer, head, weights, len(full_precision), quantized)
    )
    add_rows(sums, weights, np.int64(0), head.values, full_precision, None)
    for member in range(group):
        out = call.out[head.start, head.number * group + member]
        for index in range(dim):
            out[index] = sums[member, index]


@compiled
def _visible(call: PagedCall, now: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List the slots in sight, kind after kind, and the bounds of the kinds. At first there is only one kind."""
    slots = np.empty(len(positions), np.uint32)
    count = 0
    oldest = max(0, now - call.sliding_window + 1)
    for slot in range(len(positions)):
        slots[count] = slot
        count += positions[slot] >= oldest
    if now < call.period:
        return slots[:count], np.array([0, count])
    kinds = np.empty(count, np.int64)
    bounds = np.zeros(KINDS + 2, np.int64)
    for index in range(count):
        position = positions[slots[index]]
        kinds[index] = is_odd(position, call.period) + 2 * (now >= stops_at(position, call.period))
        bounds[kinds[index] + 2] += 1
    ordered = np.empty(count, np.uint32)
    bounds = bounds.cumsum()
    for index in range(count):
        ordered[bounds[kinds[index] + 1]] = slots[index]
        bounds[kinds[index] + 1] += 1
    return ordered, bounds[:-1]


@compiled
def _quantized_logits(
    quantizer: CpuQuantizer,
    head: PagedHead,
    logits: np.ndarray,
    at: int,
    queries: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Fill in the `logits` of quantized `slots`, from column `at`. The codes' midpoint and scale come off the sums."""
    codes, scales = quantized_slots(quantizer, head)
    mask, value_mask = masks(quantizer)
    transformed = new_vectors(len(queries), codes.shape[1])
    for member in range(len(queries)):
        copy_numbers(transformed[member], queries[member])
    if len(quantizer.smoothing):
        divide_by_factors(quantizer.smoothing[head.number], transformed)
    transform_vectors(transformed, quantizer.order)
    shrink = np.float32(1 / (value_mask + 1))
    dot_rows(logits, at, transformed, codes, slots, mask)
    factors = _scales(scales, np.uintp(0), slots)
    for member in range(len(transformed)):
        row = logits[member, at:]
        midpoint = np.float32(mask / 2) * _total(transformed[member])
        for index in range(len(slots)):
            row[index] = (row[index] - midpoint) * shrink * factors[index]
    if len(quantizer.smoothing):
        _add_centres(quantizer, head, logits, at, queries, slots)


@compiled
def _add_centres(
    quantizer: CpuQuantizer,
    head: PagedHead,
    logits: np.ndarray,
    at: int,
    queries: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Add to the `logits` what smoothing took out of the quantized keys."""
    positions = head.positions[len(head.keys) :]
    centres = np.empty((ROWS, head.keys.shape[1]), np.float32)
    products = np.empty((len(queries), ROWS), np.float32)
    rows = np.arange(ROWS, dtype=np.uint32)
    for start in range(0, len(slots), ROWS):
        count = min(ROWS, len(slots) - start)
        for row in range(count):
            write_centre(
                quantizer.smoothing[head.number],
                positions[slots[start + row]] % quantizer.period,
                centres[row],
            )
        dot_rows(products, np.int64(0), queries, centres, rows[:count], None)
        for member in range(len(queries)):
            for row in range(count):
                logits[member, at + start + row] += products[member, row]


@compiled
def _quantized_sums(
    quantizer: CpuQuantizer, head: PagedHead, weights: np.ndarray, at: int, slots: np.ndarray
) -> np.ndarray:
    """Sum the values of quantized `slots` by the `weights` from column `at` on, which it scales in place."""
    codes, scales = quantized_slots(quantizer, head)
    _, mask = masks(quantizer)
    sums = new_vectors(len(weights), codes.shape[1])
    factors = _scales(scales, np.uintp(1), slots)
    for member in range(len(weights)):
        row = weights[member, at:]
        for index in range(len(slots)):
            row[index] *= factors[index]
        midpoint = np.float32(mask / 2) * _total(row)
        for index in range(sums.shape[1]):
            sums[member, index] = -midpoint
    add_rows(sums, weights, at, codes, slots, mask)
    transform_vectors(sums, quantizer.order)
    return sums


@compiled
def _scales(scales: np.ndarray, which: np.uintp, slots: np.ndarray) -> np.ndarray:
    factors = np.empty(len(slots), np.float32)
    for index in range(len(slots)):
        factors[index] = widen(scales[slots[index], which])
    return factors


@compiled
def _total(vector: np.ndarray) -> float:
    rows = vector.reshape(1, -1)
    total = multiply(0, 0)
    for piece in range(pieces_of(len(vector))):
        total = add(total, load_piece(rows, 0, piece, None))
    return sum_lanes(total)


@compiled
def _softmax(logits: np.ndarray, count: int, softcap: float, sink: float) -> None:
    """Take the softmax in place, over the first `count` of the `logits` and a `sink`."""
    tile = logits.reshape(-1, LANES)
    peaks = new_tiles(1, 1)[0]
    total = multiply(0, 0)
    for row in range(len(tile) if softcap else 0):
        store(tile, row, capped(load(tile, row), softcap))
    logits[count:] = -np.inf
    store(peaks, 0, peak_of(tile, load(tile, 0)))
    peak = max(peaks.max(), sink)
    for row in range(len(tile)):
        store(tile, row, exp2(subtract(load(tile, row), peak)))
        total = add(total, load(tile, row))
    scale_rows(tile, 1 / (sum_lanes(total) + np.exp2(sink - peak)))
