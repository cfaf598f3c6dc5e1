"""The paged kernels on CPU: hands tensors to the compiled code, which computes and writes fp32."""

import functools

import numpy as np
import torch
from torch import Tensor

from kvpop.kernels.arithmetic import LN_2
from kvpop.kernels.cpu_threads import share_tasks
from kvpop.kernels.paged import cpu_chunk, cpu_step
from kvpop.kernels.paged.arguments import NO_SLIDING_WINDOW, PagedLayer
from kvpop.kernels.paged.cpu_pages import PagedCall
from kvpop.kernels.paged.cpu_quantizer import CpuQuantizer
from kvpop.kernels.paged.quantizer import hadamard_order
from kvpop.kernels.paged.requests import Requests

# numba has no 16-bit floats, so it gets their bits, and `widen` tells the two apart by these types.
# So 16-bit codes must not come as int16.
_CARRIERS = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.int16: torch.uint16}
_NO_STREAMS = np.empty(0, np.int64)
_NO_FLOATS = np.empty(0, np.float32)
_NO_SMOOTHING = np.empty((0, 0, 0), np.float32)


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """The CPU path of `kvpop.kernels.paged_step`."""
    wide = out.float()
    call = _call(layer, requests, query, keys, values, wide)
    unscored = np.zeros((keys.shape[1], len(keys)), call.like_priorities.dtype)
    _step(layer, call, _cpu_quantizer(layer), unscored, 0)
    if wide is not out:
        out.copy_(wide)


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
    wide = out.float()
    call = _call(layer, requests.only_chunks(), query, keys, values, wide)
    quantizer = _cpu_quantizer(layer)
    arriving = priorities.contiguous().numpy()
    if requests.steps:
        _step(layer, call._replace(requests=requests.only_steps().table.numpy()), quantizer, arriving, delay)
    heads = (len(call.requests), keys.shape[1])
    largest = max(layer.slots.sizes)
    born, ends = np.zeros((2, *heads, largest + requests.longest), np.int32)
    leaving = (*heads, requests.longest if quantizer else 0)
    lives = cpu_chunk.Lives(
        largest=largest,
        born=born,
        ends=ends,
        codes=np.empty((*leaving, keys.shape[-1]), quantizer.like_codes.dtype if quantizer else np.uint8),
        scales=np.empty((*leaving, 2), quantizer.like_scales.dtype if quantizer else np.uint16),
    )
    logits = len(call.requests) * query.shape[1] * requests.longest * largest
    new_ends = np.zeros(arriving.shape, np.int32)
    share_tasks(cpu_chunk.admit, call, quantizer, lives, arriving, delay, new_ends, logits=logits)
    share_tasks(cpu_chunk.attend, call, quantizer, lives, logits=logits)
    share_tasks(cpu_chunk.commit, call, quantizer, lives, logits=logits)
    if wide is not out:
        out.copy_(wide)
    return torch.from_numpy(new_ends)


def _step(
    layer: PagedLayer, call: PagedCall, quantizer: CpuQuantizer | None, arriving: np.ndarray, delay: int
) -> None:
    logits = len(call.requests) * call.query.shape[1] * max(layer.slots.sizes)
    share_tasks(cpu_step.step, call, quantizer, arriving, delay, layer.eviction != "frozen", logits=logits)


def _call(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> PagedCall:
    attention = layer.attention
    slots = layer.slots
    page_count, page_bytes = layer.pages.shape
    stride = layer.pages.stride(0)
    return PagedCall(
        # Flat, because a caller's pages may have gaps between them.
        pages=layer.pages.as_strided([(page_count - 1) * stride + page_bytes], [1]).numpy(),
        stride=stride,
        keys_at=slots.offsets["keys"],
        values_at=slots.offsets["values"],
        priorities_at=slots.offsets["priorities"],
        positions_at=slots.offsets["positions"],
        like_priorities=_empty_array(slots.fields["priorities"].dtype),
        like_positions=_empty_array(slots.fields["positions"].dtype),
        segments=layer.segments.numpy(),
        requests=requests.table.numpy(),
        query=_as_array(query),
        keys=_as_array(keys),
        values=_as_array(values),
        out=out.numpy(),
        window=slots.window,
        sliding_window=min(attention.sliding_window or NO_SLIDING_WINDOW, NO_SLIDING_WINDOW),
        streams=_NO_STREAMS if layer.streams is None else layer.streams.numpy(),
        gated=layer.eviction == "gated",
        scale=attention.scale / LN_2,
        softcap=(attention.softcap or 0) / LN_2,
        sink_logits=_NO_FLOATS if attention.sink_logits is None else attention.sink_logits.numpy(),
        frequencies=attention.rope.frequencies.numpy() if attention.rope else _NO_FLOATS,
        period=attention.period,
    )


def _as_array(tensor: Tensor) -> np.ndarray:
    """Return a contiguous array, in the dtype that carries the tensor's into compiled code."""
    tensor = tensor.contiguous()
    if carrier := _CARRIERS.get(tensor.dtype):
        tensor = tensor.view(carrier)
    return tensor.numpy()


@functools.cache
def _empty_array(dtype: torch.dtype) -> np.ndarray:
    """Return an array that only carries a field's dtype into compiled code."""
    return _as_array(torch.empty(0, dtype=dtype, device="cpu"))


def _cpu_quantizer(layer: PagedLayer) -> CpuQuantizer | None:
    slots = layer.slots
    if (quantizer := slots.quantizer) is None:
        return None
    smoothing = layer.attention.smoothing
    return CpuQuantizer(
        codes_at=slots.offsets["codes"],
        scales_at=slots.offsets["scales"],
        like_codes=_empty_array(slots.fields["codes"].dtype),
        like_scales=_empty_array(slots.fields["scales"].dtype),
        key_bits=quantizer.key_bits,
        value_bits=quantizer.value_bits,
        order=hadamard_order(slots.head_dim),
        smoothing=smoothing.table.numpy() if smoothing else _NO_SMOOTHING,
        period=layer.attention.period,
    )
