"""A chunk on CPU, in three passes: find every token's end, attend, and only then overwrite the evicted."""

from typing import NamedTuple

import numpy as np

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_compile import compiled
from kvpop.kernels.cpu_rows import new_vectors, widen_row
from kvpop.kernels.cpu_threads import borrowed, next_task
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
from kvpop.kernels.cpu_vectors import LANES, divide, load, store, where_less
from kvpop.kernels.paged.cpu_admit import admit_tokens
from kvpop.kernels.paged.cpu_hadamard import transform_lanes
from kvpop.kernels.paged.cpu_pages import (
    PagedCall,
    PagedHead,
    copy_numbers,
    full_precision_pair,
    head_of,
    quantized_slots,
    rule_of,
    write_slot,
)
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer, dequantize, quantize
from kvpop.kernels.paged.cpu_rope import is_odd, rotate, stops_at
from kvpop.kernels.paged.cpu_smoothing import divide_by_factors, write_centre
from kvpop.kernels.paged.requests import COUNT
from kvpop.kernels.paged.rope import KINDS


class Lives(NamedTuple):
    """What the first pass finds. `born` and `ends` are `[R, H, largest + longest]`: for each slot's old token, then
    for each new one. `codes` and `scales` are `[R, H, longest, ...]`: of the token that leaves the ring at each query.
    """

    largest: int
    born: np.ndarray  # Positions.
    ends: np.ndarray
    codes: np.ndarray
    scales: np.ndarray


class QueryBlock(NamedTuple):
    """A head's queries from `first` to `stop` of the call, one to a lane, and the head's rows of the `Lives`."""

    seen: int
    first: int
    stop: int
    quantized_from: int  # Tokens from this position on are quantized as they leave the ring.
    kinds: int  # Until the positions have wrapped round, all keys are of one.
    born: np.ndarray
    ends: np.ndarray


class Softmax(NamedTuple):
    """A block part of the way through its keys."""

    sums: np.ndarray  # [group, D, LANES]
    peaks: np.ndarray  # [group, LANES]
    totals: np.ndarray
    keys: np.ndarray  # `ROWS` of `new_vectors`: the next to be folded in.
    values: np.ndarray
    scratch: np.ndarray  # Two tiles to work in.


@compiled
def admit(
    counter: np.ndarray,
    call: PagedCall,
    quantizer: CpuQuantizer | None,
    lives: Lives,
    priorities: np.ndarray,
    delay: int,
    new_ends: np.ndarray,
) -> None:
    """Run the first pass. `priorities` and `new_ends` are `[H, T]`."""
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head = head_of(borrowed(call), request, number)
        largest = lives.largest
        if not head.tokens:
            continue
        born = lives.born[request, number]
        ends = lives.ends[request, number]
        for index in range(len(born)):
            born[index] = (
                head.positions[index] if index < len(head.positions) else head.seen + index - largest
            )
        arriving = priorities[number][head.start : head.start + head.tokens]
        rule = rule_of(call, head)
        admit_tokens(rule, head.priorities, head.positions, arriving, delay, ends[:largest], ends[largest:])
        for index in range(head.tokens):
            new_ends[number, head.start + index] = ends[largest + index]
        if quantizer is not None:
            _quantize_survivors(borrowed(call), borrowed(quantizer), head, borrowed(lives), request)


@compiled
def _quantize_survivors(
    call: PagedCall, quantizer: CpuQuantizer, head: PagedHead, lives: Lives, request: int
) -> None:
    """Quantize the tokens that outlive their place in the ring."""
    codes = lives.codes[request, head.number]
    scales = lives.scales[request, head.number]
    for query in range(max(0, len(head.keys) - head.seen), head.tokens):
        position = head.seen + query - call.window
        index = position % call.window if position < head.seen else lives.largest + position - head.seen
        if lives.ends[request, head.number, index] > query:
            key, value = full_precision_pair(call, head, position)
            quantize(quantizer, head.number, position, key, value, codes[query], scales[query])


@compiled
def commit(counter: np.ndarray, call: PagedCall, quantizer: CpuQuantizer | None, lives: Lives) -> None:
    """Run the third pass."""
    while True:
        request, number = divmod(next_task(counter), call.keys.shape[1])
        if request >= len(call.requests):
            return
        head = head_of(borrowed(call), request, number)
        if head.tokens:
            _write_survivors(borrowed(call), borrowed(quantizer), head, borrowed(lives), request)


@compiled
def _write_survivors(
    call: PagedCall, quantizer: CpuQuantizer | None, head: PagedHead, lives: Lives, request: int
) -> None:
    """Bring keys and values in line with the positions, which the first pass has changed."""
    filled = min(len(head.positions), head.seen + head.tokens)
    left_the_ring = max(0, head.seen - call.window)
    if quantizer is not None:
        codes, scales = quantized_slots(quantizer, head)
        for row in range(filled - len(head.keys)):
            position = head.positions[len(head.keys) + row]
            if position >= left_the_ring:
                leaves_at = position + call.window - head.seen
                copy_numbers(codes[row], lives.codes[request, head.number, leaves_at])
                copy_numbers(scales[row], lives.scales[request, head.number, leaves_at])
    # The ring comes last, since the other slots may copy from it.
    for slot in range(min(filled, len(head.keys)) - 1, -1, -1):
        if head.positions[slot] >= (left_the_ring if slot >= call.window else head.seen):
            write_slot(call, quantizer, head, slot)


@compiled
def attend(counter: np.ndarray, call: PagedCall, quantizer: CpuQuantizer | None, lives: Lives) -> None:
    """Run the second pass. A task is one block of queries, one to a lane, of one KV head."""
    blocks = pieces_of(lives.ends.shape[2] - lives.largest)
    while True:
        row, from_last = divmod(next_task(counter), blocks)
        request, number = divmod(row, call.keys.shape[1])
        if request >= len(call.requests):
            return
        # Late blocks are the longest, and the last task should be short.
        first = (blocks - 1 - from_last) * LANES
        if first < call.requests[request, COUNT]:
            head = head_of(borrowed(call), request, number)
            _attend_block(borrowed(call), borrowed(quantizer), head, borrowed(lives), request, first)


@compiled
def _attend_block(
    call: PagedCall, quantizer: CpuQuantizer | None, head: PagedHead, lives: Lives, request: int, first: int
) -> None:
    group = call.query.shape[1] // call.keys.shape[1]
    dim = call.query.shape[2]
    stop = min(first + LANES, head.tokens)
    largest = lives.largest
    softmax = Softmax(
        sums=new_tiles(group, dim),
        peaks=new_tiles(1, group)[0],
        totals=new_tiles(1, group)[0],
        keys=new_vectors(ROWS, dim),
        values=new_vectors(ROWS, dim),
        scratch=new_tiles(2, ROWS),
    )
    for member in range(group):
        sinks = len(call.sink_logits) > 0
        softmax.peaks[member] = call.sink_logits[head.number * group + member] / LN_2 if sinks else NO_PEAK
        softmax.totals[member] = sinks
    born = lives.born[request, head.number]
    ends = lives.ends[request, head.number][: largest + stop]
    block = QueryBlock(
        seen=head.seen,
        first=first,
        stop=stop,
        quantized_from=head.seen + head.tokens if quantizer is None else len(head.keys) - call.window,
        kinds=KINDS if head.seen + stop > call.period else 1,
        born=born,
        ends=ends,
    )
    if quantizer is not None:
        _attend_quantized(
            call,
            quantizer,
            head,
            block,
            borrowed(softmax),
            lives.codes[request, head.number],
            lives.scales[request, head.number],
        )
    _attend_full_precision(call, head, block, borrowed(softmax), largest)
    for member in range(group):
        scale_rows(softmax.sums[member], divide(1, load(softmax.totals, member)))
        out = call.out[head.start + first : head.start + stop, head.number * group + member]
        from_lanes(out, softmax.sums[member])


@compiled
def _attend_quantized(
    call: PagedCall,
    quantizer: CpuQuantizer,
    head: PagedHead,
    block: QueryBlock,
    softmax: Softmax,
    new_codes: np.ndarray,
    new_scales: np.ndarray,
) -> None:
    """Attend to the quantized tokens. They come first, so that their sums take the Hadamard transform alone."""
    codes, scales = quantized_slots(quantizer, head)
    keys = softmax.keys.reshape(-1, LANES)
    values = softmax.values.reshape(-1, LANES)
    smooths = len(quantizer.smoothing) > 0
    centres = np.empty((ROWS if smooths else 0, call.query.shape[2]), np.float32)
    for kind in range(block.kinds):
        alive = _alive(call, block, kind, np.bool_(True))
        queries = _block_queries(call, head, block, kind)
        transformed = queries.copy()
        for member in range(len(transformed) if smooths else 0):
            divide_by_factors(quantizer.smoothing[head.number], transformed[member].T)
        _hadamard_transform(quantizer, transformed)
        for start in range(0, len(alive), ROWS):
            part = alive[start : start + ROWS]
            for row in range(len(part)):
                slot = part[row, 0] - len(head.keys)
                leaves_at = block.born[part[row, 0]] + call.window - head.seen
                if leaves_at < 0:
                    dequantize(quantizer, codes, scales, slot, keys, values, row)
                else:
                    dequantize(quantizer, new_codes, new_scales, leaves_at, keys, values, row)
                if smooths:
                    position = block.born[part[row, 0]] % quantizer.period
                    write_centre(quantizer.smoothing[head.number], position, centres[row])
            _fold(softmax, transformed, part, call.softcap, centres, queries)
    _hadamard_transform(quantizer, softmax.sums)


@compiled
def _attend_full_precision(
    call: PagedCall, head: PagedHead, block: QueryBlock, softmax: Softmax, largest: int
) -> None:
    heads, dim = call.keys.shape[1:]
    keys = softmax.keys.reshape(-1, LANES)
    values = softmax.values.reshape(-1, LANES)
    new_keys = call.keys.reshape(-1, dim)
    new_values = call.values.reshape(-1, dim)
    no_centres = np.empty((0, dim), np.float32)
    for kind in range(block.kinds):
        alive = _alive(call, block, kind, np.bool_(False))
        queries = _block_queries(call, head, block, kind)
        for start in range(0, len(alive), ROWS):
            part = alive[start : start + ROWS]
            for row in range(len(part)):
                index = part[row, 0]
                if index < largest:
                    widen_row(keys, row, head.keys, index)
                    widen_row(values, row, head.values, index)
                else:
                    token = (head.start + index - largest) * heads + head.number
                    widen_row(keys, row, new_keys, token)
                    widen_row(values, row, new_values, token)
            _fold(softmax, queries, part, call.softcap, no_centres, queries)


@compiled
def _alive(call: PagedCall, block: QueryBlock, kind: int, quantized: bool) -> np.ndarray:
    """List the tokens that a query of the block sees as of a `kind`, and `quantized` or in full precision.

    A row has a token's index, the first lane that sees it so, and the first after that which does not.
    """
    seen = block.seen
    first = block.first
    born = block.born
    ends = block.ends
    alive = np.empty((len(ends), 3), np.int64)
    count = 0
    for index in range(len(ends)):
        if ends[index] <= first:
            continue
        position = int(born[index])
        begin = position - seen
        end = int(ends[index])
        leaves = begin + call.window if position >= block.quantized_from else end
        begin, end = (leaves, end) if quantized else (begin, min(end, leaves))
        if block.kinds > 1:
            stops = stops_at(position, call.period) - seen
            begin, end = (max(begin, stops), end) if kind >= 2 else (begin, min(end, stops))
            end *= is_odd(position, call.period) == kind % 2
        alive[count, 0] = index
        alive[count, 1] = begin - first
        alive[count, 2] = end - first
        count += max(begin, first) < min(end, block.stop)
    return alive[:count]


@compiled
def _block_queries(call: PagedCall, head: PagedHead, block: QueryBlock, kind: int) -> np.ndarray:
    """Return the queries as `[group, D, LANES]`, scaled, and rotated to meet the keys of a `kind`."""
    group = call.query.shape[1] // call.keys.shape[1]
    dim = call.query.shape[2]
    queries = new_tiles(group, dim)
    first = block.first
    stop = block.stop
    for member in range(group):
        stored = call.query[head.start + first : head.start + stop, head.number * group + member]
        to_lanes(queries[member], stored, call.scale)
    for lane in range(stop - first if kind else 0):
        rotate(queries[:, :, lane], call.frequencies, call.period, head.seen + first + lane, kind)
    return queries


@compiled
def _hadamard_transform(quantizer: CpuQuantizer, tiles: np.ndarray) -> None:
    """Multiply each of `tiles` `[group, D, LANES]` by the Hadamard matrix, in place."""
    for member in range(len(tiles)):
        transform_lanes(tiles[member], quantizer.order)


@compiled
def _fold(
    softmax: Softmax,
    queries: np.ndarray,
    alive: np.ndarray,
    softcap: float,
    centres: np.ndarray,
    untransformed: np.ndarray,
) -> None:
    """Attend to as many of the next keys and values as `alive` has rows.

    If the keys are smoothed, their `centres` meet the `untransformed` queries. Otherwise `centres` is empty.
    """
    sums = softmax.sums
    keys = softmax.keys
    values = softmax.values
    bias = softmax.scratch[0]
    logits = softmax.scratch[1]
    count = len(alive)
    dim = sums.shape[1]
    for row in range(count):
        begun = where_less(lane_numbers(), alive[row, 1], -np.inf, 0)
        store(bias, row, where_less(lane_numbers(), alive[row, 2], begun, -np.inf))
    for member in range(len(sums)):
        add_products(logits, bias, keys[:count, :dim], queries[member])
        if len(centres):
            add_products(logits, logits, centres[:count, :dim], untransformed[member])
        for row in range(count if softcap else 0):
            store(logits, row, where_less(load(bias, row), 0, -np.inf, capped(load(logits, row), softcap)))
        scale_rows(sums[member], advance_softmax(logits[:count], softmax.peaks, softmax.totals, member))
        add_products(sums[member], sums[member], values[:count, :dim].T, logits)
