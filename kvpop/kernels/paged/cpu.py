"""The paged kernels on CPU: hands tensors to the compiled code."""

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_threads import share_tasks
from kvpop.kernels.paged import cpu_chunk, cpu_step
from kvpop.kernels.paged.arguments import NO_SLIDING_WINDOW, PagedLayer, Requests
from kvpop.kernels.paged.cpu_pages import Call
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer
from kvpop.kernels.paged.quantizer import hadamard, hadamard_order

# numba has no 16-bit floats, so it gets their bits, and `widen` tells the two apart by these types.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16}
_NO_STREAMS, _NO_FLOATS, _NO_DOUBLES = (np.empty(0, dtype) for dtype in (np.int64, np.float32, np.float64))
_NO_SMOOTHING = np.empty((0, 0, 0), np.float32)
_NO_CODES: dict[int, np.ndarray] = {4: np.empty(0, np.uint8), 8: np.empty(0, np.uint16)}


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The CPU path of `kvpop.kernels.paged_step`."""
    call = _call(layer, requests, query, keys, values, out)
    quantizer = _cpu_quantizer(layer, keys)
    share_tasks(cpu_step.step, call, quantizer, logits=len(call.requests) * query.shape[1] * max(layer.sizes))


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
    call = _call(layer, requests, query, keys, values, out)
    quantizer = _cpu_quantizer(layer, keys)
    heads = priorities.shape[:2]
    largest = max(layer.sizes)
    born, ends = np.zeros((2, *heads, largest + requests.longest), np.int32)
    leaving = *heads, requests.longest if quantizer else 0
    codes = np.empty((*leaving, keys.shape[-1]), quantizer.code.dtype if quantizer else np.uint8)
    lives = cpu_chunk.Lives(largest, born, ends, codes, np.empty((*leaving, 2), np.uint16))
    logits = len(call.requests) * query.shape[1] * requests.longest * largest
    share_tasks(
        cpu_chunk.admit, call, quantizer, lives, priorities.contiguous().numpy(), delay, logits=logits
    )
    share_tasks(cpu_chunk.attend, call, quantizer, lives, logits=logits)
    share_tasks(cpu_chunk.commit, call, quantizer, logits=logits)
    return torch.from_numpy(ends[..., largest:])


def _call(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> Call:
    memory = layer.memory
    attention = layer.attention
    pages, width = memory.shape
    stride = memory.stride(0)
    carrier = _CARRIERS.get(keys.dtype, keys.dtype)
    query, keys, values = (vectors.contiguous().view(carrier) for vectors in (query, keys, values))
    keys_at, values_at, priorities_at, positions_at = layer.offsets[:4]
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
        min(attention.sliding_window or NO_SLIDING_WINDOW, NO_SLIDING_WINDOW),
        _NO_STREAMS if layer.streams is None else layer.streams.numpy(),
        layer.eviction == "gated",
        attention.scale / LN_2,
        (attention.softcap or 0) / LN_2,
        _NO_FLOATS if attention.sink_logits is None else attention.sink_logits.numpy(),
        attention.rope.frequencies.numpy() if attention.rope else _NO_FLOATS,
        attention.period,
        int(layer.window + layer.quantizer.sinks) if layer.quantizer else 0,
        _NO_FLOATS if layer.quantizer else _NO_DOUBLES,
    )


def _cpu_quantizer(layer: PagedLayer, keys: Tensor) -> CpuQuantizer | None:
    if (quantizer := layer.quantizer) is None:
        return None
    dim = keys.shape[-1]
    codes_at, scales_at = layer.offsets[4:]
    smoothing = layer.attention.smoothing
    return CpuQuantizer(
        codes_at=codes_at,
        scales_at=scales_at,
        key_bits=quantizer.key_bits,
        value_bits=quantizer.value_bits,
        code=_NO_CODES[quantizer.bits],
        hadamard=hadamard(dim, keys.device).numpy(),
        order=hadamard_order(dim),
        smoothing=smoothing.table.numpy() if smoothing else _NO_SMOOTHING,
        period=layer.attention.period,
    )
