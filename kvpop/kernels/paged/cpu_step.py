"""A decoding step as one compiled kernel, which evicts, writes, and then reads each key and value once.

A task is one KV head of one request. The lanes run along a vector's dimensions.
"""

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task
from kvpop.kernels.cpu_tiles import capped, exp2, new_tiles, peak_of, pieces_of, scale_rows
from kvpop.kernels.cpu_vectors import (
    LANES,
    add,
    load,
    load_piece,
    multiply,
    multiply_add,
    store,
    subtract,
    sum_lanes,
)
from kvpop.kernels.paged.cpu_admit import admit_tokens
from kvpop.kernels.paged.cpu_pages import Call, Head, head_of, rule_of, write_vectors

# The group's query heads take turns over so many slots, which stay in the L1 cache meanwhile.
_SLOTS_AT_ONCE = 8


@compiled
def step(counter: np.ndarray, call: Call) -> None:
    unscored = np.zeros(1)
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head = head_of(call, request, number)
        if head.tokens:
            ends = np.empty(len(head.positions) + 1, np.int32)
            rule = rule_of(call, head)
            admit_tokens(rule, head.priorities, head.positions, unscored, np.int64(0), ends[1:], ends[:1])
            write_vectors(call, head)
            _attend(call, head)


@compiled
def _attend(call: Call, head: Head) -> None:
    group = call.query.shape[1] // call.keys.shape[1]
    asking = slice(head.number * group, (head.number + 1) * group)
    slots = _visible(head.positions[: head.seen + 1], max(0, head.seen - call.horizon + 1))
    weights = _logits(call.query[head.first, asking], call.scale, head.keys, slots)
    for member in range(group):
        sink = call.sink_logits[asking.start + member] / LN_2 if len(call.sink_logits) else -np.inf
        _softmax(weights[member], len(slots), call.softcap, sink)
    _mix(call.out[head.first, asking], weights, head.values, slots)


@compiled
def _visible(positions: np.ndarray, oldest: int) -> np.ndarray:
    slots, count = np.empty(len(positions), np.uint32), 0
    for slot in range(len(positions)):
        slots[count] = slot
        count += positions[slot] >= oldest
    return slots[:count]


@compiled
def _logits(query: np.ndarray, scale: float, keys: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """`[G, slots]`, padded to a multiple of `LANES`."""
    group, pieces = len(query), pieces_of(keys.shape[1])
    asking, logits = (
        new_tiles(1, group * pieces)[0],
        new_tiles(group, pieces_of(len(slots))).reshape(group, -1),
    )
    for member, piece in np.ndindex(group, pieces):
        store(asking, member * pieces + piece, multiply(load_piece(query, member, piece), scale))
    for index, slot in enumerate(slots):
        first = load_piece(keys, slot, 0)
        for member in range(group):
            terms = multiply(load(asking, member * pieces), first)
            for piece in range(1, pieces):
                terms = multiply_add(
                    load(asking, member * pieces + piece), load_piece(keys, slot, piece), terms
                )
            logits[member, index] = sum_lanes(terms)
    return logits


@compiled
def _softmax(logits: np.ndarray, count: int, softcap: float, sink: float) -> None:
    """In place, over the first `count` and a `sink`."""
    tile, peaks, total = logits.reshape(-1, LANES), new_tiles(1, 1)[0], multiply(0, 0)
    for row in range(len(tile) if softcap else 0):
        store(tile, row, capped(load(tile, row), softcap))
    logits[count:] = -np.inf
    store(peaks, 0, peak_of(tile, load(tile, 0)))
    peak = max(peaks.max(), sink)
    for row in range(len(tile)):
        store(tile, row, exp2(subtract(load(tile, row), peak)))
        total = add(total, load(tile, row))
    scale_rows(tile, 1 / (sum_lanes(total) + np.exp2(sink - peak)))


@compiled
def _mix(out: np.ndarray, weights: np.ndarray, values: np.ndarray, slots: np.ndarray) -> None:
    pieces = pieces_of(values.shape[1])
    sums = new_tiles(1, len(out) * pieces)[0]
    for first in range(0, len(slots), _SLOTS_AT_ONCE):
        for member in range(len(out)):
            for piece in range(pieces):
                total = load(sums, member * pieces + piece)
                for index in range(np.uintp(first), np.uintp(min(first + _SLOTS_AT_ONCE, len(slots)))):
                    total = multiply_add(
                        weights[member, index], load_piece(values, slots[index], piece), total
                    )
                store(sums, member * pieces + piece, total)
    by_member = sums.reshape(len(out), -1)
    for member, dim in np.ndindex(out.shape):
        out[member, dim] = by_member[member, dim]
