"""The paged kernels on CPU: hands tensors to the compiled code."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_threads import share_tasks
from kvpop.kernels.paged import cpu_chunk, cpu_step
from kvpop.kernels.paged.arguments import NO_HORIZON, PagedLayer, Requests
from kvpop.kernels.paged.cpu_pages import Call

# numba has no 16-bit floats, so it gets their bits, and `widen` tells the two apart by these types.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_STREAMS, _NO_SINKS = np.empty(0, np.int64), np.empty(0, np.float32)


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The CPU path of `kvpop.kernels.paged_step`."""
    call = _call(layer, requests, query, keys, values, out)
    share_tasks(cpu_step.step, call, logits=len(call.requests) * query.shape[1] * max(layer.sizes))


def paged_chunk(
    layer: PagedLayer,
    requests: Requests,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    priorities: Tensor,
    delay: int,
) -> Tensor:
    """The CPU path of `kvpop.kernels.paged_chunk`."""
    call, largest = _call(layer, requests, query, keys, values, out), max(layer.sizes)
    ends = np.zeros((*priorities.shape[:2], largest + requests.longest), np.int32)
    logits = len(call.requests) * query.shape[1] * requests.longest * largest
    share_tasks(cpu_chunk.admit, call, priorities.contiguous().numpy(), delay, ends, largest, logits=logits)
    share_tasks(cpu_chunk.attend, call, ends, largest, logits=logits)
    share_tasks(cpu_chunk.commit, call, logits=logits)
    return torch.from_numpy(ends[..., largest:])


def _call(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> Call:
    memory, (scale, horizon, softcap, sink_logits) = layer.memory, layer.attention
    (pages, width), stride = memory.shape, memory.stride(0)
    carrier = _CARRIERS.get(keys.dtype, keys.dtype)
    query, keys, values = (vectors.contiguous().view(carrier) for vectors in (query, keys, values))
    keys_at, values_at, priorities_at, positions_at = layer.offsets
    return Call(
        # Flat, because a caller's pages may have gaps between them.
        memory.as_strided([(pages - 1) * stride + width], [1]).numpy(),
        stride,
        keys_at,
        values_at,
        priorities_at,
        positions_at,
        layer.bounds.numpy(),
        requests.table.numpy(),
        query.numpy(),
        keys.numpy(),
        values.numpy(),
        out.numpy(),
        int(layer.window),
        min(horizon or NO_HORIZON, NO_HORIZON),
        _NO_STREAMS if layer.streams is None else layer.streams.numpy(),
        layer.eviction == "gated",
        scale / LN_2,
        (softcap or 0) / LN_2,
        _NO_SINKS if sink_logits is None else sink_logits.numpy(),
    )
