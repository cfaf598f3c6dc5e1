"""The kernels' entry points, and the one place that picks a device's path.

Paths that need Triton or numba are imported on first use, so that importing kvpop needs neither.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.kernels.arithmetic import attention_dtype
from kvpop.kernels.launching import is_dry_run
from kvpop.kernels.paged.arguments import Attention, PagedLayer
from kvpop.kernels.paged.quantizer import Quantizer
from kvpop.kernels.paged.requests import Requests
from kvpop.kernels.paged.rope import Rope
from kvpop.kernels.paged.smoothing import Smoothing
from kvpop.kernels.paged.spec import LayerSlots
from kvpop.kernels.sparse.autograd import attend
from kvpop.kernels.sparse.gates import Gates
from kvpop.kernels.topk.ranking import TopK, each_head


def running_topk(
    priorities: Tensor, slots: int | tuple[int, ...], window: int, expiry: Tensor | None = None
) -> TopK:
    """Lifetimes under a budget of `slots`: the newest `window` tokens and the best `k = slots - window`.

    At query `q`, a token whose expiry has come dies and frees its place. Then token `q - window` joins the
    held set, and if that exceeds `k` the lowest priority dies. Ties go to the newer token.

    Args:
        priorities: fp32 or fp64 `[b, H, N]`; +inf protects a token.
        slots: The same for all heads, or each head's.
        expiry: integer `[b, H, N]`, strictly increasing along N, with `expiry[t] > t + window`.
    """
    _check_budget(min(each_head(slots, priorities)), window)
    if _on_cuda(priorities):
        from kvpop.kernels.topk import gpu

        return gpu.running_topk(priorities, slots, window, expiry)
    from kvpop.kernels.topk import cpu

    return cpu.running_topk(priorities, slots, window, expiry)


def sparse_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    ends: Tensor,
    scale: float,
    gates: Gates | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention of the last T of N tokens over the tokens alive at each. A query must see itself.

    Both results are differentiable, to `query`, `keys`, `values` and the gates' tensors.

    Args:
        query: `[b, Hq, T, D]`, with `T <= N` and `Hq` a multiple of `H`.
        keys, values: `[b, H, N, D]`.
        ends: integer `[b, H, N]`; 0 marks an empty slot.
        softcap: As in `Attention`. Gates are added after it.

    Returns:
        The output `[b, Hq, T, D]` in the query's dtype, and the logits' log-sum-exp, fp32 `[b, Hq, T]`.
    """
    if _on_cuda(query):
        from kvpop.kernels.sparse import gpu

        return attend(gpu, query, keys, values, ends, scale, gates, softcap)
    from kvpop.kernels.sparse import cpu

    return attend(cpu, query, keys, values, ends, scale, gates, softcap)


@torch.no_grad()
def future_attention(
    query: Tensor,
    keys: Tensor,
    lse: Tensor,
    scale: float,
    window: int,
    sliding_window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The log of the attention that each token gets from later queries: fp32 `[b, Hq, N]`, no gradient.

    For token `t`, that is the log-sum-exp of `scale * query[d] . keys[t] - lse[d]` over `d` in
    `[t + window, min(N, t + sliding_window))`, and -inf where the range is empty. A `softcap` bounds the first term.

    Args:
        query: `[b, Hq, N, D]`.
        keys: `[b, H, N, D]`.
        lse: `[b, Hq, N]`.
    """
    on_cuda = _on_cuda(query)
    dtype = attention_dtype(query)
    query = query.to(dtype)
    keys = keys.to(dtype)
    lse = lse.float()
    if on_cuda:
        from kvpop.kernels.future import gpu

        return gpu.future_attention(query, keys, lse, scale, window, sliding_window, softcap)
    from kvpop.kernels.future import cpu

    return cpu.future_attention(query, keys, lse, scale, window, sliding_window, softcap)


def paged_step(
    layer: PagedLayer, requests: Requests, query: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """Write each request's one token into its page, with a priority of 0, and attend. Traceable as a full graph.

    Args:
        query, out: `[T, Hq, D]`. `out` is contiguous, and only the requests' tokens are written.
        keys, values: `[T, H, D]`, in the dtype of the query and the slots.
    """
    if torch.compiler.is_compiling():
        attention = layer.attention
        slots = layer.slots
        _step_operator(
            pages=layer.pages,
            field_names=" ".join(list(slots.offsets.keys())),
            offsets=list(slots.offsets.values()),
            segments=layer.segments,
            sizes=slots.sizes,
            window=slots.window,
            bits=slots.quantizer.bits if slots.quantizer else None,
            sinks=slots.quantizer.sinks if slots.quantizer else 0,
            streams=layer.streams,
            eviction=layer.eviction,
            scale=attention.scale,
            sliding_window=attention.sliding_window,
            softcap=attention.softcap,
            sink_logits=attention.sink_logits,
            frequencies=attention.rope.frequencies if attention.rope else None,
            period=attention.period,
            smoothing=attention.smoothing.table if attention.smoothing else None,
            table=requests.table,
            query=query,
            keys=keys,
            values=values,
            out=out,
        )
    else:
        _paged(query).paged_step(layer, requests, query, keys, values, out)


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
    """As `paged_step` for each of a request's tokens in turn, but all at once.

    Args:
        priorities: `[H, T]`, finite and in the dtype of the page's: of the token `delay` before each one.
        delay: Below the window.

    Returns:
        int32 `[H, T]`: for each token of `requests.only_chunks()`, the first of its request's tokens in this call
        that no longer sees it, or their count.
    """
    return _paged(query).paged_chunk(layer, requests, query, keys, values, out, priorities, delay)


def uses_triton(tensor: Tensor) -> bool:
    """Say whether a cache takes the CUDA path for it."""
    return is_dry_run() or _on_cuda(tensor)


def _paged(query: Tensor) -> Any:
    return import_module("kvpop.kernels.paged.gpu" if uses_triton(query) else "kvpop.kernels.paged.cpu")


# An operator that declares what it writes is run in place; a traced write to a view would clone every page.
@torch.library.custom_op("kvpop::paged_step", mutates_args=("pages", "out"))
def _step_operator(
    pages: Tensor,
    field_names: str,
    offsets: list[int],
    segments: Tensor,
    sizes: list[int],
    window: int,
    bits: int | None,
    sinks: int,
    streams: Tensor | None,
    eviction: str,
    scale: float,
    sliding_window: int | None,
    softcap: float | None,
    sink_logits: Tensor | None,
    frequencies: Tensor | None,
    period: int,
    smoothing: Tensor | None,
    table: Tensor,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
) -> None:
    """Put the records together again, since an operator takes only tensors and simple values, and run the step."""
    attention = Attention(
        scale=scale,
        sliding_window=sliding_window,
        softcap=softcap,
        sink_logits=sink_logits,
        rope=None if frequencies is None else Rope(frequencies, period),
        smoothing=None if smoothing is None else Smoothing(smoothing),
    )
    slots = LayerSlots(
        sizes=sizes,
        window=window,
        head_dim=keys.shape[-1],
        dtype=keys.dtype,
        quantizer=None if bits is None else Quantizer(bits=bits, sinks=sinks),
        offsets=dict(zip(field_names.split(), offsets, strict=True)),
    )
    layer = PagedLayer(
        pages=pages, slots=slots, segments=segments, attention=attention, streams=streams, eviction=eviction
    )
    _paged(query).paged_step(layer, Requests(table, 1), query, keys, values, out)


def _on_cuda(tensor: Tensor) -> bool:
    if tensor.device.type not in ("cpu", "cuda"):
        raise KvpopError(f"kvpop has no kernels for {tensor.device.type!r}. Move the model to CPU or CUDA.")
    return tensor.device.type == "cuda"


def _check_budget(slots: int, window: int) -> None:
    # The compiled walks check no bounds.
    if not 0 <= window < slots:
        raise KvpopError(f"Need 0 <= window < slots, got window={window} and slots={slots}.")
