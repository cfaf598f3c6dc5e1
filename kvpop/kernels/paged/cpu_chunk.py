"""A chunk on CPU, in three passes: find every token's end, attend, and only then overwrite the evicted.

`ends` is `[R, H, largest + longest]`: for each slot's old token, then for each new one.
"""

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_threads import next_task
from kvpop.kernels.cpu_tiles import (
    NO_PEAK,
    ROWS,
    add_products,
    advance_softmax,
    capped,
    from_lanes,
    lane_numbers,
    new_tiles,
    pieces_of,
    scale_rows,
    to_lanes,
)
from kvpop.kernels.cpu_vectors import LANES, divide, load, store, where_less, widen
from kvpop.kernels.paged.cpu_admit import admit_tokens
from kvpop.kernels.paged.cpu_pages import Call, Head, head_of, rule_of, write_vectors


@compiled
def admit(
    counter: np.ndarray, call: Call, priorities: np.ndarray, delay: int, ends: np.ndarray, largest: int
) -> None:
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head, own = head_of(call, request, number), ends[request, number]
        if head.tokens:
            arriving, rule = priorities[request, number][: head.tokens], rule_of(call, head)
            admit_tokens(rule, head.priorities, head.positions, arriving, delay, own[:largest], own[largest:])


@compiled
def commit(counter: np.ndarray, call: Call) -> None:
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head = head_of(call, request, number)
        if head.tokens:
            write_vectors(call, head)


@compiled
def attend(counter: np.ndarray, call: Call, ends: np.ndarray, largest: int) -> None:
    """A task is one block of queries, one to a lane, of one KV head."""
    blocks = pieces_of(ends.shape[2] - largest)
    while True:
        row, from_last = divmod(next_task(counter), blocks)
        request, number = divmod(row, call.keys.shape[1])
        if request >= len(call.requests):
            return
        # Late blocks are the longest, and the last task should be short.
        first = (blocks - 1 - from_last) * LANES
        if first < call.requests[request, 2]:
            _attend_block(call, head_of(call, request, number), ends[request, number], largest, first)


@compiled
def _attend_block(call: Call, head: Head, ends: np.ndarray, largest: int, first: int) -> None:
    group, dim = call.query.shape[1] // call.keys.shape[1], call.query.shape[2]
    stop = min(first + LANES, head.tokens)
    tokens = slice(head.first + first, head.first + stop)
    asking, sums = new_tiles(group, dim), new_tiles(group, dim)
    logits, bias = new_tiles(1, ROWS)[0], new_tiles(1, ROWS)[0]
    peaks, totals = new_tiles(1, group)[0], new_tiles(1, group)[0]
    keys, values = np.empty((ROWS, dim), np.float32), np.empty((ROWS, dim), np.float32)
    for member in range(group):
        query_head = head.number * group + member
        to_lanes(asking[member], call.query[tokens, query_head], call.scale)
        peaks[member] = call.sink_logits[query_head] / LN_2 if len(call.sink_logits) else NO_PEAK
        totals[member] = len(call.sink_logits) > 0

    alive = _alive(ends[: largest + stop], first)
    for start in range(0, len(alive), ROWS):
        count = min(ROWS, len(alive) - start)
        for row, index in enumerate(alive[start : start + count]):
            if index < largest:
                _widen_into(keys[row], head.keys[index])
                _widen_into(values[row], head.values[index])
            else:
                _widen_into(keys[row], call.keys[head.first + index - largest, head.number])
                _widen_into(values[row], call.values[head.first + index - largest, head.number])
            written = where_less(lane_numbers(), index - largest - first, -np.inf, 0)
            store(bias, row, where_less(lane_numbers(), ends[index] - first, written, -np.inf))
        for member in range(group):
            add_products(logits, bias, keys[:count], asking[member])
            for row in range(count if call.softcap else 0):
                store(
                    logits,
                    row,
                    where_less(load(bias, row), 0, -np.inf, capped(load(logits, row), call.softcap)),
                )
            scale_rows(sums[member], advance_softmax(logits[:count], peaks, totals, member))
            add_products(sums[member], sums[member], values[:count].T, logits)

    for member in range(group):
        scale_rows(sums[member], divide(1, load(totals, member)))
        from_lanes(call.out[tokens, head.number * group + member], sums[member])


@compiled
def _alive(ends: np.ndarray, first: int) -> np.ndarray:
    """The indices of the tokens that outlive the query `first`."""
    indices, count = np.empty(len(ends), np.int64), 0
    for index in range(len(ends)):
        indices[count] = index
        count += ends[index] > first
    return indices[:count]


@compiled
def _widen_into(target: np.ndarray, source: np.ndarray) -> None:
    for index in range(len(target)):
        target[index] = widen(source[index])
