"""The mLSTM's memory for all of a call's requests, in place in their pages. A program has one head of one request."""

import triton
import triton.language as tl
from torch import Tensor

from kvpop.kernels.gpu_tiles import ALL_REGISTERS, padded_size
from kvpop.kernels.launching import launch
from kvpop.kernels.paged.gpu_pages import COUNT, PAGE, SEEN, SIZES, START, column_of, store_rows
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.scoring.gpu import fine_dot

_TOKENS = 16
_QUEUED = 512
# As in `kvpop.scorers.recurrence`.
_EPSILON = tl.constexpr(1e-6)
_FLOOR = tl.constexpr(-60.0)


def recall(requests: Requests, written: Tensor, queries: Tensor, matrix: Tensor, log_scale: Tensor) -> Tensor:
    """Write each token to its request's memory, and return what its query then reads, RMS-normed: `[H, T, S]`.

    Args:
        written: `[H, T, 2 * S + 2]`: a key, a value, and the input and forget gates.
        queries: `[H, T, at least S]`, of which the first `S` count.
        matrix, log_scale: The `Memory` of every page, as views `[pages, H, ...]`.
    """
    heads, tokens = written.shape[:2]
    size = matrix.shape[2]
    recalled = written.new_empty(heads, tokens, size)
    launch(
        _recall_kernel,
        (len(requests.table), heads),
        requests_ptr=requests.table,
        written_ptr=written,
        queries_ptr=queries,
        matrix_ptr=matrix,
        log_scale_ptr=log_scale,
        recalled_ptr=recalled,
        stride=matrix.stride(0),
        tokens=tokens,
        QUERY_WIDTH=queries.shape[2],
        SIZE=size,
        BLOCK_S=padded_size(size),
        BLOCK=_TOKENS,
        num_warps=8,
        maxnreg=ALL_REGISTERS,
    )
    return recalled


@triton.jit(do_not_specialize=SIZES)
def _recall_kernel(
    requests_ptr: tl.tensor,
    written_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    log_scale_ptr: tl.tensor,
    recalled_ptr: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    QUERY_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE).to(tl.int64)
    start = column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    if count == 0:
        return
    dims = tl.arange(0, BLOCK_S)
    is_dim = dims < SIZE
    is_entry = is_dim[:, None] & is_dim[None, :]
    stored = matrix_ptr + page * stride + (head * SIZE + dims) * (SIZE + 1)
    stored_scale = log_scale_ptr + page * stride + head
    # A request that has seen nothing may have a dirty page.
    matrix = tl.load(stored[:, None] + dims[None, :], mask=is_entry & (seen > 0), other=0.0)
    normaliser = tl.load(stored + SIZE, mask=is_dim & (seen > 0), other=0.0)
    log_scale = tl.load(stored_scale, mask=seen > 0, other=0.0)

    lanes = tl.arange(0, BLOCK)
    is_earlier = lanes[None, :] <= lanes[:, None]
    for offset in range(0, count, BLOCK):
        exists = offset + lanes < count
        wanted = exists[:, None] & is_dim[None, :]
        rows = (head * tokens + start + offset + lanes).to(tl.int64)
        written = written_ptr + rows * (2 * SIZE + 2)
        keys = tl.load(written[:, None] + dims[None, :], mask=wanted, other=0.0)
        values = tl.load(written[:, None] + SIZE + dims[None, :], mask=wanted, other=0.0)
        queries = tl.load(queries_ptr + rows[:, None] * QUERY_WIDTH + dims[None, :], mask=wanted, other=0.0)
        queries *= SIZE**-0.5
        # Filler writes nothing and forgets nothing.
        input_gate = tl.load(written + 2 * SIZE, mask=exists, other=-1e30)
        forget_gate = tl.load(written + 2 * SIZE + 1, mask=exists, other=1e30)
        log_forget = tl.minimum(forget_gate, 0) - tl.log(1 + tl.exp(-tl.abs(forget_gate)))

        # Token s weighs exp(forgotten[t] + strength[s]) at token t.
        forgotten = tl.cumsum(log_forget, 0)
        strength = input_gate - forgotten
        visible = tl.where(is_earlier, strength[None, :], float("-inf"))
        peak = tl.maximum(tl.max(visible, 1), log_scale)
        within = fine_dot(queries, tl.trans(keys)) * tl.exp(visible - peak[:, None])
        carried = queries * tl.exp(log_scale - peak)[:, None]
        read = fine_dot(within, values) + fine_dot(carried, matrix)
        total = tl.sum(within, 1) + tl.sum(carried * normaliser[None, :], 1)
        least = tl.exp(tl.minimum(-forgotten - peak, -_FLOOR))
        read /= (tl.maximum(tl.abs(total), least) + _EPSILON)[:, None]
        read /= tl.sqrt(tl.sum(read * read, 1) / SIZE + 1e-4)[:, None]
        store_rows(recalled_ptr, rows, exists, read, SIZE, BLOCK_S)

        last_peak = tl.max(peak, 0)
        kept = tl.exp(log_scale - last_peak)
        weighted = keys * tl.exp(strength - last_peak)[:, None]
        matrix = matrix * kept + fine_dot(tl.trans(weighted), values)
        normaliser = normaliser * kept + tl.sum(weighted, 0)
        log_scale = tl.sum(log_forget, 0) + last_peak

    tl.debug_barrier()
    tl.store(stored[:, None] + dims[None, :], matrix, mask=is_entry)
    tl.store(stored + SIZE, normaliser, mask=is_dim)
    tl.store(stored_scale, log_scale)


def add_due(requests: Requests, scores: Tensor, arriving: Tensor, waiting: Tensor) -> None:
    """Queue the `arriving` scores `[H, T]` behind those `waiting` `[pages, H, delay]`, and add the due to `scores`."""
    launch(
        _queue_kernel,
        (len(requests.table), len(scores)),
        requests_ptr=requests.table,
        scores_ptr=scores,
        arriving_ptr=arriving,
        waiting_ptr=waiting,
        stride=waiting.stride(0),
        tokens=scores.shape[1],
        delay=waiting.shape[2],
        BLOCK=_QUEUED,
    )


@triton.jit(do_not_specialize=SIZES)
def _queue_kernel(
    requests_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    arriving_ptr: tl.tensor,
    waiting_ptr: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    delay: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    head = tl.program_id(1)
    page = column_of(requests_ptr, request, PAGE).to(tl.int64)
    first = head * tokens + column_of(requests_ptr, request, START)
    count = column_of(requests_ptr, request, COUNT)
    seen = column_of(requests_ptr, request, SEEN)
    waiting = waiting_ptr + page * stride + head * delay
    for offset in range(0, tl.where(count > 0, count + delay, 0), BLOCK):
        index = offset + tl.arange(0, BLOCK)
        has_waited = index < delay
        has_arrived = (index >= delay) & (index < count + delay)
        queued = tl.load(waiting + index, mask=has_waited & (seen > 0), other=0.0)
        queued += tl.load(arriving_ptr + first + index - delay, mask=has_arrived, other=0.0)
        scores = tl.load(scores_ptr + first + index, mask=index < count, other=0.0)
        # The queue moves towards its front, over entries that this tile or an earlier one has read.
        tl.debug_barrier()
        tl.store(scores_ptr + first + index, scores + queued, mask=index < count)
        tl.store(waiting + index - count, queued, mask=(index >= count) & (index < count + delay))
