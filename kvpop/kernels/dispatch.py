"""The kernels' entry points, and the one place that picks a device's path.

Paths that need Triton or numba are imported on first use, so that importing kvpop needs neither.
"""

import torch
from torch import Tensor

from kvpop.errors import KvpopError
from kvpop.kernels.arithmetic import attention_dtype
from kvpop.kernels.sparse.autograd import attend
from kvpop.kernels.sparse.gates import Gates
from kvpop.kernels.topk.ranking import TopK
from kvpop.kernels.victim import reference as plain_victim


def running_topk(priorities: Tensor, slots: int, window: int, expiry: Tensor | None = None) -> TopK:
    """Lifetimes under a budget of `slots`: the newest `window` tokens and the best `k = slots - window`.

    At query `q`, a token whose expiry has come dies and frees its place. Then token `q - window` joins the
    held set, and if that exceeds `k` the lowest priority dies. Ties go to the newer token.

    Args:
        priorities: fp32 or fp64 `[b, H, N]`; +inf protects a token.
        expiry: integer `[b, H, N]`, strictly increasing along N, with `expiry[t] > t + window`.
    """
    _check_budget(slots, window)
    if _on_cuda(priorities):
        from kvpop.kernels.topk import gpu

        return gpu.running_topk(priorities, slots, window, expiry)
    from kvpop.kernels.topk import cpu

    return cpu.running_topk(priorities, slots, window, expiry)


def random_lifetimes(
    positions: Tensor, streams: Tensor, protected: int, slots: int, window: int, expiry: Tensor | None = None
) -> Tensor:
    """Lifetimes as in `running_topk`, with each victim drawn anew: int32 `[b, H, N]`.

    The victim at query `q` is the held token, newcomer included, at a position of at least `protected` with
    the lowest `random_draws(stream, positions[q], position)`. If all are protected, the oldest dies.

    Args:
        positions: int32 `[b, H, N]`, strictly increasing along N.
        streams: int64 `[H]`, from `random_streams`.
    """
    _check_budget(slots, window)
    streams = streams.to(positions.device)
    if _on_cuda(positions):
        from kvpop.kernels.random import gpu

        return gpu.random_lifetimes(positions, streams, protected, slots, window, expiry)
    from kvpop.kernels.random import cpu

    return cpu.random_lifetimes(positions, streams, protected, slots, window, expiry)


def victim_slot(
    priorities: Tensor,
    positions: Tensor,
    now: Tensor,
    protected: Tensor,
    window: int,
    horizon: int | None = None,
) -> Tensor:
    """One step of `running_topk`: the slot `[b, H, 1]` that the token at position `now` takes.

    That is the first empty slot, else one past the `horizon`, else the worst outside the `window` and the
    `protected` leading tokens. Of equals the oldest goes.

    Args:
        priorities: fp64 `[b, H, slots]`.
        positions: int32 `[b, H, slots]`, -1 where empty.
        now, protected: int32 `[b, 1, 1]`.
    """
    if torch.compiler.is_compiling() or _on_cuda(positions):
        return plain_victim.victim_slot(priorities, positions, now, protected, window, horizon)
    from kvpop.kernels.victim import cpu

    return cpu.victim_slot(priorities, positions, now, protected, window, horizon)


def sparse_attention(
    query: Tensor, keys: Tensor, values: Tensor, ends: Tensor, scale: float, gates: Gates | None = None
) -> tuple[Tensor, Tensor]:
    """Attention of the last T of N tokens over the tokens alive at each. A query must see itself.

    Both results are differentiable, to `query`, `keys`, `values` and the gates' tensors.

    Args:
        query: `[b, Hq, T, D]`, with `T <= N` and `Hq` a multiple of `H`.
        keys, values: `[b, H, N, D]`.
        ends: integer `[b, H, N]`; 0 marks an empty slot.

    Returns:
        The output `[b, Hq, T, D]` in the query's dtype, and the logits' log-sum-exp, fp32 `[b, Hq, T]`.
    """
    if _on_cuda(query):
        from kvpop.kernels.sparse import gpu

        return attend(gpu, query, keys, values, ends, scale, gates)
    from kvpop.kernels.sparse import cpu

    return attend(cpu, query, keys, values, ends, scale, gates)


@torch.no_grad()
def future_attention(
    query: Tensor, keys: Tensor, lse: Tensor, scale: float, window: int, horizon: int | None = None
) -> Tensor:
    """The log of the attention that each token gets from later queries: fp32 `[b, Hq, N]`, no gradient.

    For token `t`, that is the log-sum-exp of `scale * query[d] . keys[t] - lse[d]` over `d` in
    `[t + window, min(N, t + horizon))`, and -inf where the range is empty.

    Args:
        query: `[b, Hq, N, D]`.
        keys: `[b, H, N, D]`.
        lse: `[b, Hq, N]`.
    """
    on_cuda = _on_cuda(query)
    dtype = attention_dtype(query)
    query, keys, lse = query.to(dtype), keys.to(dtype), lse.float()
    if on_cuda:
        from kvpop.kernels.future import gpu

        return gpu.future_attention(query, keys, lse, scale, window, horizon)
    from kvpop.kernels.future import cpu

    return cpu.future_attention(query, keys, lse, scale, window, horizon)


def decode_attention(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None = None
) -> Tensor:
    """One query per row over the filled slots of a cache: `[b, Hq, 1, D]`. Traceable as a full graph.

    Args:
        query: `[b, Hq, 1, D]`.
        keys, values: `[b, H, B, D]`; or with `bounds`, head after head in `[b, 1, all slots, D]`.
        lengths: int32 `[b]`, at least 1. So many of a head's leading slots are filled, or all that it has.
        bounds: integer `[H + 1]`: where each head begins, and the last ends.
    """
    attend = _decode_operator if torch.compiler.is_compiling() else _decode
    return attend(query, keys, values, lengths, scale, bounds)


def _decode(
    query: Tensor, keys: Tensor, values: Tensor, lengths: Tensor, scale: float, bounds: Tensor | None
) -> Tensor:
    if _on_cuda(query):
        from kvpop.kernels.decode import gpu

        return gpu.decode_attention(query, keys, values, lengths, scale, bounds).contiguous()
    from kvpop.kernels.decode import cpu

    return cpu.decode_attention(query, keys, values, lengths, scale, bounds).contiguous()


# torch.compile can trace neither flash-attn nor a read of the lengths, but it can call an operator.
_decode_operator = torch.library.custom_op("kvpop::decode_attention", _decode, mutates_args=())
_decode_operator.register_fake(lambda query, *_: query.new_empty(query.shape))


def _on_cuda(tensor: Tensor) -> bool:
    if tensor.device.type not in ("cpu", "cuda"):
        raise KvpopError(f"kvpop has no kernels for {tensor.device.type!r}. Move the model to CPU or CUDA.")
    return tensor.device.type == "cuda"


def _check_budget(slots: int, window: int) -> None:
    # The compiled walks check no bounds.
    if not 0 <= window < slots:
        raise KvpopError(f"Need 0 <= window < slots, got window={window} and slots={slots}.")
